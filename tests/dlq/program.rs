//! Runs the `poison-guard` program.

use std::process::{Output, Stdio};

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_poison-guard");

/// The program with these arguments, which are split as a shell would.
pub fn program(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(shell_words::split(arguments).unwrap()).env_remove("VISUAL").env_remove("EDITOR").kill_on_drop(true);
    command.env_remove("RABBITMQ_MANAGEMENT_URL").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub async fn of(mut child: Child, input: &[u8]) -> Self {
        let _may_not_read = child.stdin.take().unwrap().write_all(input).await;
        let Output { status, stdout, stderr } = child.wait_with_output().await.unwrap();
        Self { code: status.code(), out: String::from_utf8(stdout).unwrap(), err: String::from_utf8(stderr).unwrap() }
    }

    #[track_caller]
    pub fn says(self, code: i32, text: &str) -> Self {
        assert!(self.code == Some(code) && (self.out.contains(text) || self.err.contains(text)), "{text}: {self:#?}");
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.out.lines().map(|line| line.parse().unwrap()).collect()
    }
}

pub async fn feed(arguments: &str, input: impl AsRef<[u8]>) -> Ran {
    Ran::of(program(arguments).spawn().unwrap(), input.as_ref()).await
}

pub async fn run(arguments: &str) -> Ran {
    feed(arguments, "").await
}
