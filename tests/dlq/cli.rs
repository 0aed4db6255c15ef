//! The `poison-guard` program, as a person or a script runs it.

use std::collections::BTreeSet;
use std::process::{Output, Stdio};

use lapin::uri::AMQPUri;
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::{Message, PoisonGuard, RetryPolicy};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::support::{self, Mode, Rig, ctl, env, unique, url};
use crate::world::{World, id, numbers};

const PROGRAM: &str = env!("CARGO_BIN_EXE_poison-guard");

/// The program with these arguments, which are split as a shell would.
fn program(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(shell_words::split(arguments).unwrap()).env_remove("VISUAL").env_remove("EDITOR").kill_on_drop(true);
    command.env_remove("RABBITMQ_MANAGEMENT_URL").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    async fn of(mut child: Child, input: &[u8]) -> Self {
        let _may_not_read = child.stdin.take().unwrap().write_all(input).await;
        let Output { status, stdout, stderr } = child.wait_with_output().await.unwrap();
        Self { code: status.code(), out: String::from_utf8(stdout).unwrap(), err: String::from_utf8(stderr).unwrap() }
    }

    #[track_caller]
    fn says(self, code: i32, text: &str) -> Self {
        assert!(self.code == Some(code) && (self.out.contains(text) || self.err.contains(text)), "{text}: {self:#?}");
        self
    }

    fn json(&self) -> Vec<Value> {
        self.out.lines().map(|line| line.parse().unwrap()).collect()
    }
}

async fn feed(arguments: &str, input: impl AsRef<[u8]>) -> Ran {
    Ran::of(program(arguments).spawn().unwrap(), input.as_ref()).await
}

async fn run(arguments: &str) -> Ran {
    feed(arguments, "").await
}

#[tokio::test]
async fn a_change_needs_a_filter_or_all_and_an_empty_filter_is_none() {
    for command in ["replay", "discard", "adopt"] {
        run(&format!("{command} q --yes")).await.says(1, "or --all");
        run(&format!("{command} q --yes --body ''")).await.says(2, "--body");
        run(&format!("{command} q --yes --all --class A")).await.says(2, "cannot be used with");
    }
    run("list q --since yesterday").await.says(2, "an age such as 2h");
}

#[tokio::test]
async fn a_password_is_never_printed() {
    // A server of the test's own, which hangs up.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://app:hunter2@{}", listener.local_addr().unwrap());
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let misspelt = url.replace("amqp:", "ampq:");
    for arguments in ["--help", "list q", &format!("list q {url}"), &format!("list q --url {misspelt}"), &url] {
        let ran = Ran::of(program(arguments).env("AMQP_URL", &url).spawn().unwrap(), b"").await;
        assert!(!format!("{ran:?}").contains("hunter2") && ran.out.len() + ran.err.len() > 20, "{ran:?}");
    }
    run(&format!("check q --url {url}")).await.says(3, "cannot connect");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_incident_goes_from_stats_to_replay_and_nothing_changes_without_consent() {
    let world = World::real().await;
    let (_connected, dlq) = (world.with_failures(15).await, &world.dlq);
    let stats = run(&format!("stats {dlq}")).await.says(0, "15 messages in").says(0, "█·█·█");
    stats.says(0, "4      Even   panic      1.1      2026-03-01T00:08:00Z  2026-03-01T00:14:00Z  order 8 failed");
    let listed = run(&format!("list {dlq} --json --class Odd --since '2026-03-01 00:10' --header tenant=1")).await;
    assert_eq!(Vec::from_iter(listed.json().iter().map(|line| &line["id"])), [&json!(id(11))]);

    let replay = format!("replay {dlq} --class Odd --consumer-version 1.1 --why 'fix is out'");
    run(&format!("{replay} --dry-run --yes")).await.says(0, "Would replay 3 messages");
    run(&replay).await.says(1, "pass --yes");
    feed(&replay, "n\n").await.says(1, "Nothing was changed");
    assert_eq!((world.depth(dlq).await, run(&format!("audit {dlq} --json")).await.json().len()), (15, 1));

    let mut asking = program(&replay).spawn().unwrap();
    let mut prompt = BufReader::new(asking.stderr.as_mut().unwrap());
    prompt.read_until(b'?', &mut Vec::new()).await.unwrap();
    assert_eq!(world.bodies(dlq).await, numbers(0..15), "nothing is held while it asks");
    Ran::of(asking, b"y\n").await.says(0, "Replayed 3 messages.");
    assert_eq!(world.bodies(&world.queue).await, ["9", "11", "13"]);

    let action = run(&format!("audit {dlq} --json")).await.json().pop().unwrap();
    let user = url().parse::<AMQPUri>().unwrap().authority.userinfo.username;
    assert_eq!(json!([action["action"], action["user"], action["why"]]), json!(["replay", user, "fix is out"]));
    run(&format!("replay {dlq} --all --canary 1 --watch 0s -y")).await.says(3, "is its consumer running?");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn discarding_by_age_keeps_what_is_newer_or_has_no_time() {
    let world = World::real().await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let aged = |days: u64| {
        let mut line = world.failure(days);
        line["headers"]["dlq-last-failure-at"] = (now - days * 86_400).into();
        line
    };
    world.with([aged(31), aged(29), json!({ "body": "timeless" })]).await;
    run(&format!("discard {} --older-than 30d --yes", world.dlq)).await.says(0, "Discarded 1 message.");
    assert_eq!(world.bodies(&world.dlq).await, ["29", "timeless"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn bodies_show_as_json_text_or_hex_and_no_control_character_reaches_the_terminal() {
    let world = World::real().await;
    let (nasty, dlq) = ("a\u{1b}[2J\u{9b}\u{202e}\rb", &world.dlq);
    let mut lines: Vec<_> = (0..3).map(|number| world.failure(number)).collect();
    lines[0]["body"] = r#"{"z":12345678901234567890123,"a":[{},"x\",:{"],"z":1.10}"#.into();
    lines[1]["body"] = nasty.into();
    for name in ["dlq-exception-class", "dlq-failure-reason", "dlq-cause", "dlq-order-key", "dlq-order-token", nasty] {
        lines[1]["headers"][name] = nasty.into();
    }
    lines[2] = json!({ "id": id(2), "body_base64": "QQD/" });
    world.with(lines).await;

    let pretty =
        "{\n  \"z\": 12345678901234567890123,\n  \"a\": [\n    {},\n    \"x\\\",:{\"\n  ],\n  \"z\": 1.10\n}\n";
    run(&format!("show {dlq} {}", id(0))).await.says(0, pretty);
    run(&format!("show {dlq} {}", id(2))).await.says(0, "00000000  41 00 ff ");
    run(&format!("show {dlq} {}", id(3))).await.says(1, "no message with id");
    let commands = ["stats", "list", "parked", "export", "discard --all --dry-run"].map(|name| format!("{name} {dlq}"));
    for command in commands.into_iter().chain([format!("show {dlq} {}", id(1))]) {
        for json in ["", "--json"] {
            let ran = run(&format!("{command} {json}")).await.says(0, r"a\u001b[2J\u009b\u202e");
            assert!(!(ran.out + &ran.err).contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']), "{command}");
        }
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_closed_pipe_is_quiet_and_an_incomplete_view_is_not() {
    let world = World::real().await;
    world.with_failures(50).await;
    for command in ["list", "export", "stats", "audit"] {
        let mut child = program(&format!("{command} {}", world.dlq)).spawn().unwrap();
        drop(child.stdout.take());
        assert_eq!(Ran::of(child, b"").await.says(0, "").err, "");
    }
    assert_eq!(world.bodies(&world.dlq).await, numbers(0..50));
    world.channel().basic_get(world.dlq.as_str().into(), Default::default()).await.unwrap();
    run(&format!("list {}", world.dlq)).await.says(3, "may be incomplete");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_body_is_edited_in_an_editor_or_from_a_file_and_broken_json_is_refused() {
    let world = World::real().await;
    world.with([json!({ "id": id(0), "body": "{\"n\": oops}" })]).await;
    let (dlq, edit) = (&world.dlq, format!("edit {} {} --yes", world.dlq, id(0)));
    let with_editor = async |script: &str| {
        let editor = shell_words::join(["sh", "-c", script, "editor"]);
        Ran::of(program(&edit).env("EDITOR", editor).spawn().unwrap(), b"").await
    };
    with_editor("echo >> \"$1\"").await.says(0, "unchanged");
    with_editor("echo {} > \"$1\"; exit 1").await.says(1, "nothing was changed");
    // The editor itself can see the message, so nothing is held while it runs.
    with_editor(&format!("'{PROGRAM}' show {dlq} {} && printf '{{\"n\": 1}}' > \"$1\"", id(0))).await.says(0, "Edited");
    assert_eq!(world.bodies(dlq).await, ["{\"n\": 1}"]);

    let from_file = format!("{edit} --file -");
    feed(&from_file, "{\"n\": 2,}").await.says(1, "is not JSON");
    feed(&from_file, "").await.says(1, "is empty");
    feed(&from_file, utf16("{\"n\": \"é\"}")).await.says(0, "Edited");
    assert_eq!(world.bodies(dlq).await, ["{\"n\": \"é\"}"]);
    feed(&format!("{from_file} --raw"), "\u{feff}anything").await.says(0, "Edited");
    assert_eq!(world.bodies(dlq).await, ["\u{feff}anything"]);
    assert_eq!(run(&format!("audit {dlq} --original {}", id(0))).await.out, "{\"n\": oops}");
}

/// Text as PowerShell saves it.
fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_export_overwrites_no_file_and_imports_again_unless_a_line_is_bad() {
    let world = World::real().await;
    world.with_failures(3).await;
    let (folder, dlq, other) = (tempfile::tempdir().unwrap(), &world.dlq, &world.other);
    let export = format!("export {dlq} '{}/a'", folder.path().display());
    run(&export).await.says(0, "Exported 3 messages");
    run(&format!("{export} --limit 1")).await.says(1, "exists");
    let file = std::fs::read_to_string(folder.path().join("a")).unwrap();

    feed(&format!("import {other} --yes"), format!("{file}{{\"body\"")).await.says(1, "line 4");
    feed(&format!("import {other} --dry-run"), &file).await.says(0, "Would import 3");
    run(&format!("list {other}")).await.says(1, "there is no queue");
    feed(&format!("import {other} --yes"), utf16(&file)).await.says(0, "Imported 3 messages");
    assert_eq!(run(&format!("export {other}")).await.out, file);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_foreign_queue_is_refused_with_a_pointer_to_adopt() {
    let world = World::real().await;
    let other = &world.other;
    world.declare(other, QueueType::Quorum).await;
    world.publish(other, json!({ "rbs2-error-details": "boom" }), "x").await;
    run(&format!("list {other}")).await.says(1, "poison-guard adopt").says(1, "--risk-delivery-limit");
    run(&format!("list {other} --risk-delivery-limit")).await.says(0, "boom");
    run(&format!("adopt {other} --all --yes")).await.says(0, "Moved 1 message.");
    run(&format!("list {other}.dlq")).await.says(0, "boom");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_kill_in_mid_replay_loses_nothing() {
    let world = World::real().await;
    world.with_failures(2000).await;
    let replay = format!("replay {} --all --yes", world.dlq);
    let mut child = program(&format!("{replay} --rate 100")).spawn().unwrap();
    world.wait_for(&world.queue, |depth| depth > 30).await;
    child.kill().await.unwrap();
    assert!(world.depth(&world.queue).await < 2000);
    run(&replay).await.says(0, "Replayed");
    let bodies = world.bodies(&world.queue).await;
    assert!(bodies.len() <= 2010, "at most one batch is sent twice: {}", bodies.len());
    assert_eq!(BTreeSet::from_iter(bodies), BTreeSet::from_iter(numbers(0..2000)));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn amqps_works_with_a_private_authority_and_not_without_needs_tls() {
    let world = World::real().await;
    world.with_failures(1).await;
    let list = format!("list {} --url {}", world.dlq, env("AMQPS_URL"));
    run(&list).await.says(1, "cannot connect");
    run(&format!("{list} --ca-file '{}'", env("AMQPS_CA"))).await.says(0, "order 0 failed");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_printed_topology_serves_a_guard_an_inspector_and_an_operator_with_no_configure_permission_needs_ctl() {
    // The shell and the patterns must take this name as it is.
    let (vhost, stem) = (unique("provisioned"), unique("orders"));
    let (queue, quoted) = (format!("{stem} ($x)"), format!("'{stem} ($x)'"));
    let users = ["consumer", "inspector", "operator"].map(|role| format!("{queue}-{role}"));
    let admin = url().parse::<AMQPUri>().unwrap().authority;
    let login = |user: &str, password: &str| {
        format!("amqp://{}:{password}@{}:{}/{vhost}", user.replace(" ($x)", "%20%28%24x%29"), admin.host, admin.port)
    };
    ctl(&["add_vhost", &vhost]).await;
    ctl(&["set_permissions", "-p", &vhost, &admin.userinfo.username, ".*", ".*", ".*"]).await;
    for user in &users {
        ctl(&["add_user", user, "pw"]).await;
    }
    let [consumer, inspector, operator] = users.each_ref().map(|user| login(user, "pw"));
    let admin = login(&admin.userinfo.username, &admin.userinfo.password);
    let check = format!("check {quoted} --delays 10ms --url");
    run(&format!("{check} {admin}")).await.says(2, "missing");

    let script = run(&format!("topology {quoted} --delays 10ms --vhost {vhost}")).await.says(0, "set_policy").out;
    let script = format!("rabbitmqctl() {{ \"$RABBITMQCTL\" \"$@\"; }}\n{script}");
    let applied = Command::new("sh").args(["-c", &script]).output().await.unwrap();
    assert!(applied.status.success(), "{applied:?}");
    let policies = ctl(&["list_queues", "-p", &vhost, "name", "policy"]).await;
    assert!(policies.contains(&format!("{queue}\t{queue}-backstop\n")), "{policies}");
    assert!(policies.contains(&format!("{queue}.dlq\t{queue}-guard\n")), "{policies}");
    run(&format!("{check} {admin}")).await.says(0, "ok");

    let rig = Rig::at(&admin, &queue).await;
    let retry = RetryPolicy::new().max_attempts(2).delays([std::time::Duration::from_millis(10)]);
    let guard = PoisonGuard::new(async |_: Message| Err(anyhow::anyhow!("broken"))).retry(retry).declare(false);
    let guard = support::start(&consumer, &queue, Mode::Consume, guard);
    rig.publish("order").await;
    rig.wait_for_depth(&rig.dlq(), 1).await;
    run(&format!("{check} {inspector}")).await.says(1, "holds dead letters");

    let dlq = format!("{quoted}.dlq");
    let listed = run(&format!("list {dlq} --json --url {inspector}")).await.says(0, "broken").json().remove(0);
    for change in ["replay", "discard"] {
        run(&format!("{change} {dlq} --all -y --url {inspector}")).await.says(1, "lacks a permission");
    }
    let edit = format!("edit {dlq} {} --file - -y --url {operator}", listed["id"]);
    feed(&edit, "mended").await.says(0, "Edited");
    run(&format!("replay {dlq} --all -y --url {operator}")).await.says(0, "Replayed 1 message.");
    rig.wait_for_depth(&rig.dlq(), 1).await;
    guard.stop().await;
    run(&format!("release {quoted} --key k -y --url {operator}")).await.says(0, "Released");
    let note = rig.drain(&queue).await.remove(0).properties;
    assert_eq!(
        ["key", "token"].map(|name| support::header(&note, &format!("dlq-order-{name}"))),
        [Some("k".into()), None]
    );
    let actions = run(&format!("audit {dlq} --json --url {inspector}")).await.json();
    let expected = ["edit", "replay", "release"].map(|action| json!([action, users[2]]));
    assert_eq!(Vec::from_iter(actions.iter().map(|action| json!([action["action"], action["user"]]))), expected);

    drop(rig);
    ctl(&["delete_vhost", &vhost]).await;
    for user in &users {
        ctl(&["delete_user", user]).await;
    }
}
