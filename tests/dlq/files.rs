use std::io::Cursor;

use lapin::types::{AMQPValue, DecimalValue};
use lapin_poison_guard::dlq::{Dlq, Error, Filter};
use serde_json::{Value, json};

use crate::world::{World, id};

on_both! {
    an_export_round_trips_binary_bodies_and_typed_headers,
    an_array_and_the_management_api_s_output_are_read_however_they_are_laid_out,
    an_import_that_is_run_again_adds_only_what_is_missing,
}

async fn export(dlq: &Dlq) -> String {
    let mut file = Vec::new();
    dlq.export(&Filter::default(), &mut file).await.unwrap();
    String::from_utf8(file).unwrap()
}

async fn an_export_round_trips_binary_bodies_and_typed_headers(world: World) {
    let deep = (0..62).fold(json!(1), |inner, _| json!({ "in": inner }));
    let line = json!({
        "id": id(1), "exchange": "shop", "routing_key": "order.created",
        "properties": {
            "content_type": "application/x-protobuf", "content_encoding": "gzip", "delivery_mode": 2, "priority": 3,
            "correlation_id": "c", "reply_to": "r", "message_id": "m", "timestamp": 5, "type": "t", "app_id": "a",
        },
        "headers": {
            "dlq-id": id(1), "dlq-original-exchange": "shop", "dlq-original-routing-key": "order.created",
            "text": "é\u{1b}[2J\u{9b}\u{202e}", "void": null, "bool": true, "i64": i64::MIN,
            "i8": { "$i8": -1 }, "u8": { "$u8": 255 }, "i16": { "$i16": -2 }, "u16": { "$u16": 2 },
            "i32": { "$i32": -3 }, "u32": { "$u32": u32::MAX }, "f32": { "$f32": "0.1" },
            "f64": { "$f64": "2.2250738585072014e-308" }, "decimal": { "$decimal": { "scale": 2, "value": 199 } },
            "time": { "$timestamp": 9 }, "bytes": { "$bytes": "AP8=" }, "binary text": { "$string": "/w==" },
            "array": [1, "two", [{ "$u8": 3 }]], "lookalike": { "$table": ["$i8", "text"] }, "deep": deep,
        },
        "body_base64": "AP/+gA==",
    });
    let file = export(&world.with([line.clone()]).await).await;
    assert_eq!(file.parse::<Value>().unwrap(), line);
    assert!(!file.trim_end().contains(char::is_control) && !file.contains('\u{202e}'));

    let entry = world.entries(&world.dlq).await.remove(0);
    let headers = entry.properties().headers().as_ref().unwrap().inner();
    assert_eq!(entry.body(), [0, 255, 254, 128]);
    assert_eq!(headers["i16"], AMQPValue::ShortInt(-2));
    assert_eq!(headers["bytes"], AMQPValue::ByteArray(vec![0, 255].into()));
    assert_eq!(headers["decimal"], AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 199 }));
}

async fn an_import_that_is_run_again_adds_only_what_is_missing(world: World) {
    let twin = json!({ "body": "twin" });
    let dlq = world.with([world.failure(0), twin.clone()]).await;
    let file = format!("\u{feff}{}\r\n\r\n{twin}\r\n  {twin}\r\n{}", world.failure(0), world.failure(1));
    let outcome = dlq.import(&Filter::default(), Cursor::new(file), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped), (2, 2));
    assert_eq!(world.bodies(&world.dlq).await, ["0", "twin", "twin", "1"]);
}

#[tokio::test]
async fn a_bad_line_is_refused_by_number_before_anything_is_published() {
    let world = World::fake();
    let dlq = world.with_failures(1).await;
    let header = |value: &str| format!(r#"{{"body":"","headers":{{"h":{value}}}}}"#);
    let cases = [
        ("not json".into(), "one JSON object"),
        (r#"[["x"]]"#.into(), "one JSON object"),
        (r#"[{"body":"x"},"#.into(), "cut short"),
        (r#"{"payload":"he","payload_encoding":"string","payload_bytes":5}"#.into(), "2 of its 5 bytes"),
        (r#"{"payload":"x","payload_encoding":"hex"}"#.into(), "payload_encoding"),
        (r#"{"body":"cut sh"#.into(), "EOF"),
        (r#"{"body":"a"}}"#.into(), "one JSON object"),
        ("{}".into(), "either `body` or `body_base64`"),
        (r#"{"body":"a","body_base64":""}"#.into(), "either `body` or `body_base64`"),
        (r#"{"body":"a","body":"b"}"#.into(), "duplicate field"),
        (r#"{"body":{"order":1}}"#.into(), "body: invalid type"),
        (r#"{"body_base64":"!"}"#.into(), "body_base64"),
        (r#"{"body":"","header":{}}"#.into(), "unknown field `header`"),
        (r#"{"body":"","properties":{"priority":256}}"#.into(), "properties.priority"),
        (json!({ "body": "", "routing_key": "k".repeat(256) }).to_string(), "routing_key"),
        (json!({ "body": "", "headers": { "k".repeat(256): 1 } }).to_string(), "255 bytes"),
        (json!({ "body": "", "id": id(1), "headers": { "dlq-id": id(2) } }).to_string(), "dlq-id"),
        (header(r#"{"$u8":256}"#), "headers.h"),
        (header(r#"{"$u128":1}"#), "unknown type"),
        (header("18446744073709551615"), "too large"),
        (header(&format!("{}{}", "[".repeat(70), "]".repeat(70))), "nested"),
        (header(&format!("{}{}", "[".repeat(100_000), "]".repeat(100_000))), "recursion limit"),
        (header(&json!("x".repeat(200_000)).to_string()), "do not fit"),
    ];
    let cases = cases.map(|(line, problem): (String, _)| (line.into_bytes(), problem));
    for (line, expected) in cases.into_iter().chain([(b"{\"body\":\"\xe9\"}".to_vec(), "not UTF-8")]) {
        let file = [format!("{}\n\n", world.failure(1)).into_bytes(), line].concat();
        match dlq.import(&Filter::default(), Cursor::new(file), "").await {
            Err(Error::Line { line: 3, problem }) => assert!(problem.contains(expected), "{problem}"),
            other => panic!("{expected}: {other:?}"),
        }
        assert_eq!(world.depth(&world.dlq).await, 1);
    }
}

async fn an_array_and_the_management_api_s_output_are_read_however_they_are_laid_out(world: World) {
    let fetched = json!([
        {
            "payload_bytes": 2, "redelivered": true, "exchange": "shop", "routing_key": "order", "message_count": 1,
            "properties": {
                "type": "t",
                "headers": { "id": "Not UTF-8, base64 is: /w==", "own": { "$i8": "text" }, "x-delivery-count": 3 },
            },
            "payload": "/wA=", "payload_encoding": "base64",
        },
        { "payload_bytes": 2, "properties": [], "payload": "é", "payload_encoding": "string" },
    ]);
    let file =
        format!("{fetched:#}\r\n\u{feff}{}[]\n{:#}", json!([world.failure(0), world.failure(1)]), world.failure(2));
    let dlq = world.open(&world.dlq).await;
    dlq.import(&Filter::default(), Cursor::new(&file), "").await.unwrap();
    let entries = world.entries(&world.dlq).await;
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.body())), [b"\xff\0", "é".as_bytes(), b"0", b"1", b"2"]);
    let first = entries[0].to_json();
    let expected = json!(["shop", "t", { "$string": "/w==" }, { "$table": ["$i8", "text"] }]);
    assert_eq!(
        json!([first["exchange"], first["properties"]["type"], first["headers"]["id"], first["headers"]["own"]]),
        expected
    );

    let error = dlq.check_import(&Filter::default(), format!("{file}\n{{}}").as_bytes()).unwrap_err();
    assert!(matches!(error, Error::Line { line, .. } if line == file.lines().count() as u64 + 1), "{error}");
}
