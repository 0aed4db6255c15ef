//! The JSON string "good café", as other clients publish it. Each line of the file says what wrote it.

use base64::prelude::*;
use lapin::BasicProperties;

use super::{table, text};

/// Each with its writer.
pub fn published() -> Vec<(String, BasicProperties, Vec<u8>)> {
    let read = |line| {
        let sample: serde_json::Value = serde_json::from_str(line).unwrap();
        let field = |name: &str| sample[name].as_str();
        let headers = table(field("compression").map(|name| ("compression", text(name))));
        let mut properties = BasicProperties::default().with_headers(headers);
        for (name, set) in [
            ("content_type", BasicProperties::with_content_type as fn(_, _) -> _),
            ("content_encoding", BasicProperties::with_content_encoding),
            ("type", BasicProperties::with_type),
        ] {
            properties = field(name).into_iter().fold(properties, |all, value| set(all, value.into()));
        }
        (field("by").unwrap().into(), properties, BASE64_STANDARD.decode(field("body").unwrap()).unwrap())
    };
    include_str!("bodies.jsonl").lines().map(read).collect()
}
