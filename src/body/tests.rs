use std::io::Write;

use base64::prelude::*;
use flate2::write::{DeflateEncoder, GzEncoder};

use super::*;
use crate::support::bodies;

fn declared(encoding: &str) -> BasicProperties {
    BasicProperties::default().with_content_encoding(encoding.into())
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

fn failure(body: &[u8], properties: &BasicProperties, limit: usize) -> (&'static str, String) {
    let error = to_utf8(body, properties, limit).unwrap_err();
    (error.name, error.summary)
}

#[test]
fn a_declared_charset_is_read_wherever_and_however_it_is_named() {
    let typed = |name: &str| BasicProperties::default().with_content_type(name.into());
    for (body, properties) in [
        (&b"caf\xe9"[..], declared("ISO-8859-1")),
        (b"caf\xe9", declared("latin-1")),
        (b"caf\xe9", typed("application/json; Charset=\"windows-1252\"").with_content_encoding("binary".into())),
        (b"\xfe\xff\0c\0a\0f\0\xe9", declared("UTF-16")),
        (b"c\0a\0f\0\xe9\0", declared("utf_16_le")),
        (b"caf\xa8\xa6", declared("GBK")),
        ("\u{feff}café".as_bytes(), declared("")),
        ("café".as_bytes(), declared("ISO-8859-1")),
        (&gzip("\u{feff}café".as_bytes()), declared("X-GZIP")),
    ] {
        assert_eq!(to_utf8(body, &properties, 100).unwrap(), "café".as_bytes(), "{properties:?}");
    }
    assert_eq!(failure(b"\x81", &declared("Shift_JIS"), 100).1, "the body is not valid Shift_JIS");
}

#[test]
fn plain_json_under_any_compressions_name_is_read_as_it_is() {
    for name in ["gzip", "deflate", "zip", "zstd", "bzip2", "xz", "br"] {
        for body in [r#"{"id": 1}"#, "[1, 2]", "\"text\"", "7", "[]", "{}", "null", "{\n  \"id\": 1\n}\n"] {
            assert_eq!(decompress(body.as_bytes(), &declared(name), 100).unwrap(), body.as_bytes(), "{name}");
        }
    }
}

#[test]
fn deflate_is_read_with_no_framing_too() {
    let mut encoder = DeflateEncoder::new(Vec::new(), Default::default());
    encoder.write_all(b"[1]").unwrap();
    assert_eq!(decompress(&encoder.finish().unwrap(), &declared("deflate"), 3).unwrap(), &b"[1]"[..]);
}

#[test]
fn the_limit_applies_to_the_result_and_stops_the_work() {
    assert_eq!(decompress(&gzip(&[b' '; 100]), &declared("gzip"), 100).unwrap().len(), 100);
    assert_eq!(failure(&gzip(&[b' '; 101]), &declared("gzip"), 100).0, "TooLarge");
    assert_eq!(failure(&[0xe9; 51], &declared("latin1"), 100).0, "TooLarge");
    // Each is 1 GiB, or 8 for gzip, and ends in junk that would be another error if it were reached.
    let zstd = [&b"\x28\xb5\x2f\xfd\x00\x50"[..], &b"\x02\x00\x10 ".repeat(8192)].concat();
    let bzip2 = BASE64_STANDARD
        .decode("QlpoOTFBWSZTWcpvsgcACApQAIAEQAAACCAAMMwFSepxBgFAYB4u5IpwoSGU32QO")
        .unwrap()
        .repeat(1024);
    for (name, bomb) in [("gzip", gzip(&vec![b' '; 1 << 20]).repeat(8192)), ("zstd", zstd), ("bzip2", bzip2)] {
        assert_eq!(failure(&[&bomb[..], b"\xff\xff\xff"].concat(), &declared(name), 1 << 20).0, "TooLarge", "{name}");
    }
}

#[test]
fn a_damaged_body_gives_an_error_or_text_within_the_limit_and_never_a_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (by, properties, body) in bodies::published() {
        let cut = to_utf8(&body[..12], &properties, 1000);
        assert!(cut.as_ref().is_err_and(|error| error.name == "Decode::Encoding"), "{by}: {cut:?}");
        for _ in 0..200 {
            let (mut damaged, at) = (body.clone(), rng.usize(..body.len()));
            damaged[at] = rng.u8(..);
            assert!(to_utf8(&damaged, &properties, 1000).map_or(0, |text| text.len()) <= 1000, "{by}");
        }
    }
}

#[test]
fn an_amqp_1_0_map_is_named_as_the_cause() {
    let properties = BasicProperties::default().with_type("amqp-1.0".into());
    assert!(failure(b"\0Sw\xc1\x01\0", &properties, 100).1.contains("AMQP 1.0"));
}
