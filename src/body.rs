//! Reads a body as its properties declare it: compressed, in a charset, or wrapped as an AMQP 1.0 value.

use std::borrow::Cow;
use std::io::{self, Read};

use encoding_rs::{Encoding, UTF_8};
use lapin::BasicProperties;

use crate::DecodeError;
use crate::header::Lookup;

/// What the xz format's highest preset needs. A body may ask for gigabytes.
const XZ_MEMORY_KIB: u32 = 66 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Compression {
    /// With gzip's framing, zlib's or none. Publishers mix their names up: kombu calls zlib's `application/x-gzip`.
    Deflate,
    Zip,
    Zstd,
    Bzip2,
    Xz,
    Brotli,
}

/// The body without its compression and its AMQP 1.0 wrapping. It stops at `limit` bytes.
pub(crate) fn decompress<'a>(
    body: &'a [u8],
    properties: &BasicProperties,
    limit: usize,
) -> Result<Cow<'a, [u8]>, DecodeError> {
    let body = amqp_value(body, properties)?;
    let Some((name, compression)) =
        declared_compression(properties).and_then(|name| Some((name, Compression::named(name)?)))
    else {
        return Ok(body.into());
    };
    // A relay has decompressed it, and left the declaration on.
    if is_plain_text(body) {
        return Ok(body.into());
    }
    let mut plain = Vec::new();
    let read = |reader: Box<dyn Read + 'a>| reader.take((limit as u64).saturating_add(1)).read_to_end(&mut plain);
    match compression.reader(body).and_then(read) {
        Ok(size) if size > limit => Err(DecodeError::too_large(limit)),
        Ok(_) => Ok(plain.into()),
        Err(error) => {
            Err(DecodeError::encoding(format!("the body is declared as {name:?}, but does not decompress"), error))
        }
    }
}

/// The same, and then from its declared charset into UTF-8, with no byte-order mark. With none declared it is not
/// checked.
pub(crate) fn to_utf8<'a>(
    body: &'a [u8],
    properties: &BasicProperties,
    limit: usize,
) -> Result<Cow<'a, [u8]>, DecodeError> {
    let body = decompress(body, properties, limit)?;
    let (charset, start) = Encoding::for_bom(&body).unwrap_or_else(|| (charset(properties).unwrap_or(UTF_8), 0));
    // Text in a one-byte charset is hardly ever valid UTF-8 by chance, while UTF-8 is often mislabelled.
    if charset == UTF_8 || (charset.is_single_byte() && str::from_utf8(&body).is_ok()) {
        return Ok(match body {
            Cow::Borrowed(body) => body[start..].into(),
            Cow::Owned(mut body) => {
                body.drain(..start);
                body.into()
            }
        });
    }
    match charset.decode_without_bom_handling_and_without_replacement(&body[start..]) {
        Some(text) if text.len() > limit => Err(DecodeError::too_large(limit)),
        Some(text) => Ok(text.into_owned().into_bytes().into()),
        None => Err(DecodeError::encoding(format!("the body is not valid {}", charset.name()), "malformed bytes")),
    }
}

/// The name of the body's compression, if it is a known one. Celery and kombu declare it in a header.
pub(crate) fn declared_compression(properties: &BasicProperties) -> Option<&str> {
    encodings(properties).chain(properties.text("compression")).find(|name| Compression::named(name).is_some())
}

/// A declared compression or charset that this module does not know.
pub(crate) fn unknown_encoding(properties: &BasicProperties) -> Option<&str> {
    let plain = |name: &str| ["identity", "binary"].iter().any(|plain| name.eq_ignore_ascii_case(plain));
    let mut declared = encodings(properties).chain(properties.text("compression")).chain(type_charset(properties));
    declared.find(|name| !plain(name) && Compression::named(name).is_none() && charset_named(name).is_none())
}

/// Spring AMQP lists a compression and a charset, as in `gzip, UTF-8`, and in older releases `gzip:UTF-8`.
fn encodings(properties: &BasicProperties) -> impl Iterator<Item = &str> {
    let list = properties.content_encoding().iter().flat_map(|list| list.as_str().split([',', ':']));
    list.map(str::trim).filter(|name| !name.is_empty())
}

fn type_charset(properties: &BasicProperties) -> Option<&str> {
    let parameters = properties.content_type().as_ref()?.as_str().split(';').filter_map(|pair| pair.split_once('='));
    let mut charsets = parameters.filter(|(name, _)| name.trim().eq_ignore_ascii_case("charset"));
    Some(charsets.next()?.1.trim().trim_matches('"'))
}

fn charset(properties: &BasicProperties) -> Option<&'static Encoding> {
    type_charset(properties).into_iter().chain(encodings(properties)).find_map(charset_named)
}

/// Python's spellings too, such as `latin-1` and `utf_16`.
fn charset_named(name: &str) -> Option<&'static Encoding> {
    if name.eq_ignore_ascii_case("utf-8") {
        return Some(UTF_8);
    }
    let bare = name.replace(['_', '-'], "").to_ascii_lowercase();
    let spellings = [name.into(), name.replace('_', "-"), bare.replace("utf", "utf-")];
    spellings.iter().find_map(|name| Encoding::for_label_no_replacement(name.as_bytes()))
}

fn is_plain_text(body: &[u8]) -> bool {
    str::from_utf8(body).is_ok_and(|text| !text.contains(|c: char| c.is_control() && !c.is_whitespace()))
}

/// RabbitMQ gives an AMQP 0-9-1 consumer any AMQP 1.0 body but plain data in that protocol's own encoding.
fn amqp_value<'a>(body: &'a [u8], properties: &BasicProperties) -> Result<&'a [u8], DecodeError> {
    if properties.kind().as_ref().is_none_or(|kind| kind.as_str() != "amqp-1.0") {
        return Ok(body);
    }
    // The descriptor of a value, then binary or a string with a length of one byte or of four.
    let (length, value) = match *body {
        [0, 0x53, 0x77, 0xa0 | 0xa1, length, ref value @ ..] => (length.into(), value),
        [0, 0x53, 0x77, 0xb0 | 0xb1, a, b, c, d, ref value @ ..] => (u32::from_be_bytes([a, b, c, d]), value),
        [0, 0x53, ..] => (u32::MAX, body),
        _ => return Ok(body),
    };
    let other =
        || DecodeError::encoding("the body is in AMQP 1.0's encoding".into(), "it is neither a string nor binary");
    value.get(..length as usize).ok_or_else(other)
}

impl Compression {
    fn named(name: &str) -> Option<Self> {
        let is =
            |prefix: &str, name: &'_ str| name.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix));
        let name =
            ["application/", "x-"].iter().fold(name, |name, it| if is(it, name) { &name[it.len()..] } else { name });
        let names = [
            ("gzip", Self::Deflate),
            ("zlib", Self::Deflate),
            ("deflate", Self::Deflate),
            ("zip", Self::Zip),
            ("zstd", Self::Zstd),
            ("bz2", Self::Bzip2),
            ("bzip2", Self::Bzip2),
            ("xz", Self::Xz),
            ("lzma", Self::Xz),
            ("br", Self::Brotli),
            ("brotli", Self::Brotli),
        ];
        names.into_iter().find_map(|(known, compression)| name.eq_ignore_ascii_case(known).then_some(compression))
    }

    fn reader<'a>(self, body: &'a [u8]) -> io::Result<Box<dyn Read + 'a>> {
        use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
        Ok(match (self, body) {
            (Self::Deflate, [0x1f, 0x8b, ..]) => Box::new(MultiGzDecoder::new(body)),
            (Self::Deflate, &[method, flags, ..])
                if method & 15 == 8 && u16::from_be_bytes([method, flags]) % 31 == 0 =>
            {
                Box::new(ZlibDecoder::new(body))
            }
            (Self::Deflate, _) => Box::new(DeflateDecoder::new(body)),
            (Self::Zip, _) => Box::new(DeflateDecoder::new(first_zip_entry(body).ok_or(io::ErrorKind::InvalidData)?)),
            (Self::Zstd, _) => Box::new(ruzstd::decoding::StreamingDecoder::new(body).map_err(io::Error::other)?),
            (Self::Bzip2, _) => Box::new(bzip2::bufread::MultiBzDecoder::new(body)),
            (Self::Xz, _) => Box::new(lzma_rust2::XzReader::new_mem_limit(body, true, XZ_MEMORY_KIB)),
            (Self::Brotli, _) => Box::new(brotli_decompressor::Decompressor::new(body, 4096)),
        })
    }
}

/// Spring AMQP's archives have one deflated entry, which follows a header of 30 bytes, a name and extra fields.
fn first_zip_entry(archive: &[u8]) -> Option<&[u8]> {
    let header: &[u8; 30] =
        archive.first_chunk().filter(|header| header.starts_with(b"PK\x03\x04") && header[8] == 8)?;
    let length = |at: usize| usize::from(u16::from_le_bytes([header[at], header[at + 1]]));
    archive.get(30 + length(26) + length(28)..)
}

#[cfg(test)]
mod tests;
