//! Classifies reqwest's errors, and obeys `Retry-After`.

use std::time::{Duration, SystemTime};

use lapin_poison_guard::ResultExt;
use reqwest::{RequestBuilder, Response};

/// Sends the request, and fails on a 4xx or 5xx status.
pub async fn send(request: RequestBuilder) -> anyhow::Result<Response> {
    // An error's text reaches the logs and the DLQ, and a URL may hold a secret.
    let response = match request.send().await.map_err(reqwest::Error::without_url) {
        Err(error) if error.is_timeout() || error.is_connect() => Err(error).transient()?,
        sent => sent?,
    };
    let (status, wait) = (response.status().as_u16(), retry_after(&response));
    let checked = response.error_for_status().map_err(reqwest::Error::without_url);
    Ok(match (status, wait) {
        (400 | 413 | 422, _) => checked.non_retryable()?,
        (408 | 429 | 500.., Some(wait)) => checked.retry_after(wait)?,
        (408 | 429 | 500.., None) => checked.transient()?,
        // A 401, 403 or 404 is as likely the consumer's fault as the message's.
        _ => checked?,
    })
}

/// The header holds either seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get("retry-after")?.to_str().ok()?;
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use lapin_poison_guard::testing::FakeBroker;
    use lapin_poison_guard::{Class, Message, PoisonGuard};
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpSocket;

    use super::*;

    /// The class and the delay in seconds after a first attempt that gets this reply, or a refused connection.
    async fn first_failure(reply: Option<&str>) -> Option<(Class, Option<u64>)> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}/?token=secret", socket.local_addr().unwrap());
        if let Some(reply) = reply {
            let (listener, reply) = (socket.listen(1).unwrap(), format!("HTTP/1.0 {reply}\r\n\r\n"));
            tokio::spawn(async move {
                let mut request = BufReader::new(listener.accept().await.unwrap().0).lines();
                while !request.next_line().await.unwrap().unwrap().is_empty() {}
                request.get_mut().write_all(reply.as_bytes()).await.unwrap();
            });
        }
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let handler = move |message: Message| async move {
            if message.attempt() == 1 { send(client.get(url)).await.map(drop) } else { Ok(()) }
        };
        let broker = FakeBroker::new();
        broker.publish("orders", "");
        let report = broker.run_until_idle(PoisonGuard::new(handler), "orders").await.unwrap();
        let failed = report.retried.first().or(report.quarantined.first())?;
        assert!(!failed.failure.reason.contains("secret"));
        Some((failed.failure.class, failed.delay.map(|delay| delay.as_secs())))
    }

    #[tokio::test]
    async fn the_status_decides_the_class() {
        assert_eq!(first_failure(Some("200 OK")).await, None);
        assert_eq!(first_failure(Some("422 No")).await, Some((Class::NonRetryable, None)));
        assert_eq!(first_failure(Some("401 No")).await, Some((Class::Unknown, Some(1))));
        assert_eq!(first_failure(Some("503 No")).await, Some((Class::Transient, Some(1))));
        assert_eq!(first_failure(None).await, Some((Class::Transient, Some(1))));
    }

    #[tokio::test]
    async fn retry_after_sets_the_delay_up_to_a_day() {
        let (past, far) = ("Sun, 06 Nov 1994 08:49:37 GMT", "Fri, 01 Jan 2100 00:00:00 GMT");
        for (value, seconds) in [("120", 120), (far, 24 * 3600), (past, 1), ("soon", 1)] {
            let failure = first_failure(Some(&format!("429 No\r\nRetry-After: {value}"))).await;
            assert_eq!(failure, Some((Class::Transient, Some(seconds))), "{value}");
        }
    }
}
