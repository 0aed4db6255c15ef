//! Downloads. They come from the look, so they touch no message.

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream;

use super::{Answer, Visit, blocking, message};

const CHUNK: usize = 256 << 10;

/// JSON Lines, as `poison-guard export` writes them.
pub async fn messages(visit: Visit) -> Answer {
    let (queue, filter) = (visit.queue().await?, visit.params.selection().filter()?);
    let (snapshot, _) = queue.snapshot().await?;
    let state = blocking(move || Ok((snapshot.select(&filter)?.0.into_iter(), snapshot))).await?;
    let chunks = stream::try_unfold(state, |(mut rest, snapshot)| async {
        let fill = move || {
            let mut chunk = String::new();
            while let Some(position) = (chunk.len() < CHUNK).then(|| rest.next()).flatten() {
                chunk += &snapshot.load(position)?.to_line();
                chunk.push('\n');
            }
            std::io::Result::Ok((!chunk.is_empty()).then_some((chunk, (rest, snapshot))))
        };
        tokio::task::spawn_blocking(fill).await?
    });
    Ok(download(&format!("{}.jsonl", queue.name), Body::from_stream(chunks)))
}

pub async fn body(visit: Visit) -> Answer {
    let (snapshot, _) = visit.queue().await?.snapshot().await?;
    blocking(move || {
        let entry = message::find(&snapshot, &visit.params)?;
        let extension = if entry.is_json() { "json" } else { "bin" };
        Ok(download(&format!("{}.{extension}", entry.id), entry.content().into_owned().into()))
    })
    .await
}

/// The type is never the message's own, which could make the browser run it.
fn download(name: &str, body: Body) -> axum::response::Response {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(header::CONTENT_TYPE, "application/octet-stream"), (header::CONTENT_DISPOSITION, &disposition)], body)
        .into_response()
}
