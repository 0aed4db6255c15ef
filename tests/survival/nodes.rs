//! A broker or a cluster of one's own, to stop, kill and alarm.

use std::path::PathBuf;
use std::process::{Child, Stdio};

use tokio::process::Command;

use crate::scene::become_consumer_if_asked;
use crate::support::unique;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");

/// The nodes that `scripts/broker` started in a directory.
pub struct Broker {
    directory: PathBuf,
    pub urls: Vec<String>,
    /// Removes them when its stdin closes, which is when this process ends, however it does.
    _janitor: Child,
}

#[derive(Clone, Copy, Debug)]
pub enum Alarm {
    Memory,
    Disk,
}

impl Broker {
    pub async fn start(options: &[&str]) -> Self {
        become_consumer_if_asked();
        let directory = std::env::temp_dir().join(unique("broker"));
        let mut janitor = std::process::Command::new("sh");
        janitor.args(["-c", r#"trap '' INT TERM; read -r _; "$0" stop "$1" && rm -rf "$1""#, SCRIPT]).arg(&directory);
        let _janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let exports = run(Command::new(SCRIPT).arg("start").arg(&directory).args(options)).await;
        let urls = exports.lines().find_map(|line| line.strip_prefix("export AMQP_URLS=")).unwrap();
        Self { urls: urls.replace('\\', "").split(',').map(Into::into).collect(), directory, _janitor }
    }

    /// `kill` or `restart`. Nodes count from 1.
    pub fn node(&self, command: &str, node: usize) -> impl Future<Output = String> + use<> {
        let mut script = Command::new(SCRIPT);
        script.arg(command).arg(&self.directory).arg(node.to_string());
        async move { run(&mut script).await }
    }

    pub async fn ctl(&self, arguments: &[&str]) -> String {
        run(Command::new(self.directory.join("1/rabbitmqctl")).arg("-q").args(arguments)).await
    }

    pub async fn alarm(&self, alarm: Alarm, on: bool) {
        let setting = match alarm {
            Alarm::Memory => ["set_vm_memory_high_watermark", if on { "0.0001" } else { "0.6" }],
            Alarm::Disk => ["set_disk_free_limit", if on { "1000000GB" } else { "50MB" }],
        };
        self.ctl(&setting).await;
    }
}

async fn run(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}
