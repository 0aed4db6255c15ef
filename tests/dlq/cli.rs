//! The `poison-guard` program, as a person or a script runs it.

use std::collections::BTreeSet;

use lapin::uri::AMQPUri;
use lapin_poison_guard::testing::QueueType;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::program::{PROGRAM, Ran, feed, program, run};
use crate::support::{env, url, wait_until};
use crate::world::{World, id, numbers};

#[tokio::test]
async fn a_change_needs_a_filter_or_all_and_an_empty_filter_is_none() {
    for command in ["replay", "discard", "adopt", "edit --exec cat"] {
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

    let actions = run(&format!("audit {} --json", world.dlq)).await.json();
    let count = |list: &str| actions[1..].iter().map(|action| action[list].as_array().unwrap().len()).sum::<usize>();
    let (changed, unconfirmed) = (count("messages"), count("unconfirmed"));
    assert!(changed <= 2000 && changed + unconfirmed >= 2000 && unconfirmed <= 10, "{changed} and {unconfirmed}");
    run(&format!("audit {}", world.dlq)).await.says(0, "unfinished");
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
async fn a_command_edits_each_body_and_one_that_fails_or_hangs_leaves_it_as_it_was() {
    let (world, folder) = (World::real().await, tempfile::tempdir().unwrap());
    let (dlq, trace) = (&world.dlq, folder.path().join("trace").display().to_string());
    let bodies = [format!("old $(touch {trace}) `touch {trace}`"), "fail".into(), "old 2".into(), "hang".into()];
    world.with((0..).zip(&bodies).map(|(number, body)| json!({ "id": id(number), "body": body }))).await;
    let pid = folder.path().join("pid").display().to_string();
    let script = format!(
        r#"b=$(cat); case $b in fail) echo no such field >&2; exit 5;; hang) sleep 600 & echo $! >{pid}; wait;; esac
        printf %s "$b" | sed s/old/new/"#
    );
    let edit = format!("edit {dlq} --all --timeout 3s --set-header v=2 --exec {}", shell_words::quote(&script));
    run(&format!("{edit} --dry-run")).await.says(0, "-old 2\n+new 2").says(0, "+v: \"2\"").says(0, "Would edit 4");
    assert_eq!(world.bodies(dlq).await, bodies);

    let ran = run(&format!("{edit} --yes")).await.says(3, "Edited 2 messages. 2 failed");
    ran.says(3, "no such field").says(3, &format!("{} stays as it was: the command did not end within 3s", id(3)));
    assert_eq!(world.bodies(dlq).await, ["fail", "hang", &bodies[0].replace("old", "new"), "new 2"]);
    assert!(!std::fs::exists(&trace).unwrap(), "a body was run as a command");
    let pid = std::fs::read_to_string(pid).unwrap();
    let state =
        async || tokio::process::Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().await.unwrap();
    wait_until("the command's child has ended", async || !state().await.stdout.starts_with(b"S")).await;
    let original = run(&format!("audit {dlq} --original {} --json", id(2))).await.json().remove(0);
    assert_eq!(json!([original["body"], original["headers"]["v"]]), json!(["old 2", null]));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_kill_in_mid_edit_loses_nothing_and_an_interrupt_leaves_no_duplicate() {
    let world = World::real().await;
    let dlq = world.with_failures(400).await;
    let edit = format!("edit {} --unedited --yes --exec 'sleep 0.02; cat; printf !'", world.dlq);
    for (signal, actions) in [("-INT", 2), ("-KILL", 3)] {
        let child = program(&edit).spawn().unwrap();
        wait_until("some are edited", async || {
            let trail = dlq.audit(&Default::default()).await.unwrap();
            trail.len() == actions && !trail[actions - 1].messages.is_empty()
        })
        .await;
        let pid = child.id().unwrap().to_string();
        assert!(tokio::process::Command::new("kill").args([signal, &pid]).status().await.unwrap().success());
        let ran = Ran::of(child, b"").await;
        if signal == "-INT" {
            ran.says(3, "it was stopped");
            assert_eq!(world.depth(&world.dlq).await, 400);
        }
    }
    let bodies = world.bodies(&world.dlq).await;
    assert!(bodies.iter().all(|body| !body.ends_with("!!")));
    let numbers_left = bodies.iter().map(|body| body.trim_end_matches('!').to_owned());
    assert_eq!(BTreeSet::from_iter(numbers_left), BTreeSet::from_iter(numbers(0..400)));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn near_misses_are_answered_with_what_exists_and_a_discard_names_the_keys_that_it_frees() {
    let world = World::real().await;
    let mut lines = Vec::from_iter([1, 5, 256].map(|number| world.failure(number)));
    lines[0]["headers"]["dlq-classification"] = "transient".into();
    lines[1]["properties"] = json!({ "message_id": "m-5", "type": "OrderPlaced" });
    (lines[2]["headers"]["dlq-order-key"], lines[2]["headers"]["dlq-order-token"]) = ("account-7".into(), "1".into());
    lines[2]["headers"]["dlq-replays"] = 2.into();
    let (_connected, dlq) = (world.with(lines).await, &world.dlq);
    run(&format!("list {dlq} --cause panik")).await.says(0, r#"the cause "panik"; they have "exhausted", "panic""#);
    let replay = run(&format!("replay {dlq} --class transient -y")).await.says(0, "No message is selected");
    replay.says(0, r#"which is a classification; they have "Even", "Odd""#);
    run(&format!("stats {dlq} --header tenant=7")).await.says(0, r#"they have "0", "1""#);
    assert_eq!(run(&format!("list {dlq} --cause panic --class Odd --limit 0")).await.err, "");

    let filters =
        ["--classification transient", "--message-id m-5", "--type OrderPlaced", "--max-replays 2", "--max-replays 3"];
    for (filter, expected) in filters.into_iter().zip([&[1][..], &[5], &[5], &[1, 5], &[1, 5, 256]]) {
        let ids =
            Vec::from_iter(run(&format!("list {dlq} --json {filter}")).await.json().iter().map(|it| it["id"].clone()));
        assert_eq!(json!(ids), json!(Vec::from_iter(expected.iter().map(|number| id(*number)))), "{filter}");
    }
    let start = |number| id(number).to_string()[..34].to_owned();
    run(&format!("show {dlq} {}", start(256))).await.says(0, "order 256 failed");
    run(&format!("discard {dlq} --id {} -y", start(1))).await.says(1, "starts more than one id");
    run(&format!("show {dlq} m-5")).await.says(1, "is it a message id?");
    run(&format!("discard {dlq} --id {} --dry-run", start(256))).await.says(0, r#"run without them: "account-7""#);
    run(&format!("discard {dlq} --all -y")).await.says(0, "Discarded 3 messages. Parked keys no longer wait for 1");
}

#[tokio::test]
async fn completions_name_the_commands_and_their_options() {
    for shell in ["bash", "zsh", "fish"] {
        run(&format!("completions {shell}")).await.says(0, "protect").says(0, "max-replays");
    }
    run("overview").await.says(1, "--management-url");
}
