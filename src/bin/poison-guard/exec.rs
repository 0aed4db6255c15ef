//! Runs a person's command on a body.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::edit::LARGEST_BODY;

/// What the shell command prints when given `body` on standard input, or why it failed.
pub async fn filter(command: String, body: Vec<u8>, limit: Duration) -> Result<Vec<u8>, String> {
    let (shell, flag) = if cfg!(windows) { ("cmd", "/C") } else { ("sh", "-c") };
    let mut shell = Command::new(shell);
    shell.args([flag, &command]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    // In a group of its own, all of a pipeline can be ended, and Ctrl-C does not cut its output short.
    #[cfg(unix)]
    shell.process_group(0);
    let mut child = shell.spawn().map_err(|error| format!("cannot run the command: {error}"))?;
    let timed_out = |_| Err(format!("the command did not end within {}", humantime::format_duration(limit)));
    let result = tokio::time::timeout(limit, converse(&mut child, &body)).await.unwrap_or_else(timed_out);
    // It has an id only until it has been waited for.
    #[cfg(unix)]
    if let Some(group) = child.id().and_then(|id| rustix::process::Pid::from_raw(id.try_into().ok()?)) {
        let _ended_already = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
    result
}

async fn converse(child: &mut Child, body: &[u8]) -> Result<Vec<u8>, String> {
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), mut stderr) = pipes.expect("all three are piped");
    let write = async move {
        // A command need not read its input.
        let _closed = stdin.write_all(body).await;
        Ok(())
    };
    let output = async {
        let output = read(stdout, LARGEST_BODY + 1).await?;
        if output.len() as u64 > LARGEST_BODY {
            Err(io::Error::other("it printed more than 512 MiB"))
        } else {
            Ok(output)
        }
    };
    let complaint = async {
        let start = read(&mut stderr, 300).await?;
        io::copy(&mut stderr, &mut io::sink()).await.map(|_| start)
    };
    let failed = |error| format!("the command failed: {error}");
    let ((), output, complaint) = tokio::try_join!(write, output, complaint).map_err(failed)?;
    match child.wait().await.map_err(failed)? {
        status if status.success() => Ok(output),
        status => Err(format!("the command ended with {status}: {}", String::from_utf8_lossy(&complaint).trim())),
    }
}

async fn read(from: impl AsyncRead + Unpin, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(most).read_to_end(&mut bytes).await.map(|_| bytes)
}
