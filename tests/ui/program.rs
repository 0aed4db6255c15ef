//! `poison-guard ui`, as a person starts it.

use std::path::Path;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::site::Site;
use crate::support::{env, url};
use crate::world::{World, id, numbers};

fn program(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_poison-guard"));
    command.arg("ui").args(arguments).env_remove("AMQP_URL").env_remove("RABBITMQ_MANAGEMENT_URL");
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

async fn launch(command: &mut Command, dlq: &str) -> (Child, Site) {
    let (mut child, mut link) = (command.spawn().unwrap(), String::new());
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut link).await.unwrap();
    assert!(link.starts_with("http://127.0.0.1:"), "{link:?} {:?}", child.wait_with_output().await);
    (child, Site::at(link.trim(), dlq))
}

pub async fn start(world: &World, more: &[&str]) -> (Child, Site) {
    launch(program(&[&world.dlq, "--url", &url()]).args(more), &world.dlq).await
}

#[tokio::test]
async fn the_demo_needs_nothing_and_its_guards_are_live() {
    let (_child, site) = launch(&mut program(&["--demo"]), "orders.dlq").await;
    site.get("queues", &[]).await.says(200, "ledger.dlq").says(200, "invoices_error");
    site.get("failures", &[("class", "ShopError::UnknownCurrency")]).await.says(200, "in version 2.4.0");
    Site::at(&site.link, "ledger.dlq").get("parked", &[]).await.says(200, "account-");
    let preview = site.preview("replay", &[("class", "ShopError::UnknownCurrency")]).await;
    site.confirm(&preview, &[("canary", "2"), ("watch", "50s")]).await.says(200, "of the canaries came back");
    site.confirm(&site.preview("replay", &[("cause", "exhausted")]).await, &[]).await.says(200, "Finished");
    site.get("failures", &[]).await.lacks("GatewayTimeout");
}

#[tokio::test]
async fn a_start_that_cannot_work_says_why() {
    let taken = crate::site::listener().await;
    let (taken, broker) = (taken.local_addr().unwrap().to_string(), "--url=amqp://user:secret@127.0.0.1:1");
    for (arguments, why) in [
        (&["q.dlq"][..], "--url"),
        (&[broker], "--management-url"),
        (&[broker, "q.dlq", "--listen", "everywhere"], "an IP address and a port"),
        (&[broker, "q.dlq", "--listen", &taken], "cannot listen on"),
    ] {
        let output =
            tokio::time::timeout(crate::support::PATIENCE, program(arguments).output()).await.unwrap().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && output.stdout.is_empty() && said.contains(why) && !said.contains("secret"),
            "{said}"
        );
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn it_is_read_only_by_default_and_a_kill_leaves_no_body_on_disk() {
    let (world, folder) = (World::real().await, tempfile::tempdir().unwrap());
    let mut line = world.failure(0);
    line["body"] = "x".repeat(5 << 20).into();
    world.with([line]).await;
    let with_folder =
        async |folder: &Path| launch(program(&[&world.dlq, "--url", &url()]).env("TMPDIR", folder), &world.dlq).await;
    with_folder(&folder.path().join("missing")).await.1.get("failures", &[]).await.says(409, "TMPDIR");
    let (mut child, site) = with_folder(folder.path()).await;
    site.preview("discard", &[]).await.says(403, "--allow-changes");
    assert_eq!(site.get("body", &[("id", &id(0).to_string())]).await.html.len(), 5 << 20);
    child.kill().await.unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_signal_stops_a_running_change_cleanly() {
    let world = World::real().await;
    let dlq = world.with_failures(400).await;
    let (mut child, site) = start(&world, &["--allow-changes"]).await;
    site.post(site.preview("replay", &[]).await.url.as_str(), &[("why", "slowly"), ("rate", "5")]).await;
    world.wait_for(&world.queue, |depth| depth > 0).await;
    Command::new("kill").arg(child.id().unwrap().to_string()).status().await.unwrap();
    assert!(child.wait().await.unwrap().success());
    let sent = world.depth(&world.queue).await as u64;
    assert_eq!(world.bodies(&world.dlq).await, numbers(sent..400));
    let action = dlq.audit(&Default::default()).await.unwrap().pop().unwrap();
    assert!(sent < 400 && action.result.is_some() && action.messages.len() as u64 == sent, "{action:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn needs_management_with_no_names_it_shows_each_dlq_of_the_vhost() {
    let world = World::real().await;
    world.with_failures(3).await;
    let arguments = ["--url", &url(), "--management-url", &env("RABBITMQ_MANAGEMENT_URL")];
    let (_child, site) = launch(&mut program(&arguments), &world.dlq).await;
    site.until(&site.url("queues", &[]), |page| page.text().contains(&world.dlq)).await.lacks("guest:");
    site.get("failures", &[]).await.says(200, "3 dead letters");
    Site::at(&site.link, &format!("{}.audit", world.dlq))
        .get("failures", &[])
        .await
        .says(404, "not one of the dead-letter queues");
}
