//! Drives Chromium through chromedriver, by the W3C WebDriver protocol.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::site::client;
use crate::support::wait_until;

/// WebDriver's code for the key.
pub const ENTER: &str = "\u{e007}";

pub struct Chromium {
    session: String,
    client: reqwest::Client,
    driver: Child,
}

impl Chromium {
    /// With its clock in India, half an hour off any zone that a machine is likely to be in.
    pub async fn start() -> Self {
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("TZ", "Asia/Kolkata").stdout(Stdio::piped()).process_group(0);
        let mut driver = command.spawn().expect("chromedriver is installed");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines();
        let port = loop {
            let line = lines.next_line().await.unwrap().expect("chromedriver tells its port");
            if let Some((_, port)) = line.split_once("successfully on port ") {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let quiet = "--headless --disable-gpu --disable-quic --disable-component-update --disable-dev-shm-usage \
                     --window-size=1280,900";
        // Chromium does not start as root with its sandbox.
        let root = Command::new("id").arg("-u").output().await.unwrap().stdout == b"0\n";
        let args: Vec<_> = quiet.split(' ').chain(root.then_some("--no-sandbox")).collect();
        let options = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), client: client(), driver };
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": options } })).await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn try_call(&self, path: &str, body: Value) -> Result<Value, Value> {
        let response = self.client.post(format!("{}{path}", self.session)).body(body.to_string()).send().await.unwrap();
        let succeeded = response.status().is_success();
        let value = serde_json::from_slice::<Value>(&response.bytes().await.unwrap()).unwrap()["value"].take();
        if succeeded { Ok(value) } else { Err(value["message"].clone()) }
    }

    pub async fn call(&self, path: &str, body: Value) -> Value {
        self.try_call(path, body).await.unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub async fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await;
    }

    pub async fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    /// Waits, with no reload, until the page shows this.
    pub async fn shows(&self, text: &str) {
        let script = json!({ "script": "return document.body.innerText.includes(arguments[0])", "args": [text] });
        let shown = async || self.try_call("/execute/sync", script.clone()).await == Ok(true.into());
        wait_until(&format!("the page shows {text:?}"), shown).await;
    }

    /// Tries again while the element is not there yet, or a live update has replaced it.
    async fn act(&self, xpath: &str, action: &str, body: Value) {
        let attempt = async || {
            let found = self.try_call("/element", json!({ "using": "xpath", "value": xpath })).await?;
            let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.try_call(&format!("/element/{element}/{action}"), body.clone()).await
        };
        wait_until(&format!("{xpath} takes a {action}"), async || attempt().await.is_ok()).await;
    }

    pub async fn click(&self, xpath: &str) {
        self.act(xpath, "click", json!({})).await;
    }

    /// Clicks the last link, button or summary with this text.
    pub async fn press(&self, label: &str) {
        self.click(&format!("(//*[self::a or self::button or self::summary][.='{label}'])[last()]")).await;
    }

    pub async fn fill(&self, name: &str, text: &str) {
        let field = format!("//*[@name='{name}']");
        self.act(&field, "clear", json!({})).await;
        self.act(&field, "value", json!({ "text": text })).await;
    }

    /// Types wherever the focus is.
    pub async fn keys(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": Vec::from_iter(strokes) }] }),
        )
        .await;
    }

    /// Fails if a script threw, or the content security policy had to block something.
    pub async fn finish(self) {
        assert_eq!(self.call("/se/log", json!({ "type": "browser" })).await, json!([]));
        self.client.delete(&self.session).send().await.unwrap();
    }
}

/// Ends chromedriver's whole process group, which has the browser in it if a test failed.
impl Drop for Chromium {
    fn drop(&mut self) {
        let group = format!("-{}", self.driver.id().unwrap());
        _ = std::process::Command::new("kill").args(["--", &group]).status();
    }
}
