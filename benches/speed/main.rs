//! The guard beside its peers, on a real broker. Run it with `scripts/bench`.
//!
//! Each round runs every contender once, in turn, each in a process of its own and on a fresh queue. [`work`] says how
//! the clock starts and stops.

mod guard;
mod loops;
mod queues;
mod report;
mod scenarios;
mod tap;
mod work;

use std::env;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lapin::Connection;
use tokio::process::Command;

use queues::Queues;
use report::{Sample, Series};
use scenarios::Scenario;
use tap::Tap;
use work::{Contender, JOB, JOB_VARIABLE, Job, Usage};

const RUN_LIMIT: Duration = Duration::from_secs(180);

#[tokio::main]
async fn main() -> Result<()> {
    if env::var_os(JOB_VARIABLE).is_none() {
        return compare().await;
    }
    if JOB.load.poison.is_some() {
        // Printing each panic would be most of the work.
        std::panic::set_hook(Box::new(|_| {}));
    }
    if JOB.contender.is_guard() { tokio::spawn(guard::run()).await? } else { tokio::spawn(loops::run()).await? }
}

async fn compare() -> Result<()> {
    let (mut rounds, mut shrink, mut chart, mut alone, mut names) = (3, 1, false, false, Vec::new());
    for argument in env::args().skip(1) {
        match argument.split_once('=').unwrap_or((&argument, "")) {
            ("--rounds", n) => rounds = count(n).context("--rounds=N")?,
            ("--shrink", n) => shrink = count(n).context("--shrink=N")?,
            ("--chart", _) => chart = true,
            ("--alone", _) => alone = true,
            ("--bench", _) => {}
            _ => names.push(argument),
        }
    }
    let mut scenarios = select(&names)?;
    for scenario in &mut scenarios {
        scenario.load.messages = scenario.load.messages.div_ceil(shrink);
        if alone {
            scenario.contenders = &scenario.contenders[..1];
        }
    }

    let url = env::var("AMQP_URL").context("no AMQP_URL: run scripts/bench")?;
    let connection = Connection::connect(&url, Default::default()).await?;
    let (mut results, mut failed) = (Vec::new(), Vec::new());
    for scenario in &scenarios {
        eprintln!("{}", scenario.name);
        match interleave(&connection, &url, scenario, rounds).await {
            Ok(rivals) => results.extend(rivals),
            Err(error) => failed.push(format!("{}: {error:#}", scenario.name)),
        }
    }

    report::print_figures(&results);
    if chart {
        std::fs::create_dir_all("docs")?;
        std::fs::write("docs/speed.svg", report::chart(&results)?)?;
    }
    ensure!(failed.is_empty(), "scenarios failed:\n{}", failed.join("\n"));
    Ok(())
}

fn count(text: &str) -> Result<u64> {
    Ok(text.parse::<std::num::NonZero<u64>>()?.get())
}

fn select(names: &[String]) -> Result<Vec<Scenario>> {
    let suites = [
        ("headline", scenarios::headline()),
        ("acks", scenarios::acks()),
        ("latency", scenarios::latency()),
        ("defaults", scenarios::defaults()),
        ("poison", scenarios::poison()),
        ("features", scenarios::features()),
        ("batches", scenarios::batches()),
        ("wide", scenarios::wide()),
    ];
    let (mut known, mut chosen) = (Vec::new(), Vec::new());
    for (suite, scenarios) in suites {
        known.push(suite);
        for scenario in scenarios {
            known.push(scenario.name);
            let named = names.iter().any(|name| name == suite || name == scenario.name);
            if named || names.is_empty() && suite == "headline" {
                chosen.push(scenario);
            }
        }
    }
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("{name:?} is no option, suite or scenario; there are {}", known.join(", "));
    }
    Ok(chosen)
}

async fn interleave<'a>(
    connection: &Connection,
    url: &str,
    scenario: &'a Scenario,
    rounds: u64,
) -> Result<Vec<Series<'a>>> {
    let new = |&contender| Series { scenario, contender, samples: Vec::new() };
    let mut rivals: Vec<_> = scenario.contenders.iter().map(new).collect();
    for round in 0..rounds as usize {
        // A different one goes first each round.
        let (back, front) = rivals.split_at_mut(round % scenario.contenders.len());
        for series in front.iter_mut().chain(back) {
            let sample = run(connection, url, scenario, series.contender).await;
            series.samples.push(sample.context(series.contender.label())?);
        }
    }
    Ok(rivals)
}

async fn run(connection: &Connection, url: &str, scenario: &Scenario, contender: Contender) -> Result<Sample> {
    let tap = match scenario.gap.or(scenario.stall) {
        Some(_) => Some(Tap::open(url, scenario.stall).await?),
        None => None,
    };
    let job = Job {
        contender,
        url: tap.as_ref().map_or(url, |tap| &tap.url).into(),
        queue: format!("bench-{:08x}", fastrand::u32(..)),
        load: scenario.load_for(contender),
    };
    let queues = Queues::declare(connection, scenario, &job).await?;
    let outcome = tokio::time::timeout(RUN_LIMIT, async {
        let outcome = match scenario.gap {
            Some(gap) => tokio::try_join!(consume(&job), queues.trickle(gap))?,
            None => {
                queues.fill().await?;
                (consume(&job).await?, Vec::new())
            }
        };
        queues.check().await.map(|()| outcome)
    })
    .await;
    queues.remove(connection).await?;
    let (usage, sent) = outcome.context("the run did not end")??;

    let (mut delivery_to_ack, mut publish_to_ack) = (Vec::new(), Vec::new());
    let passages = tap.map(Tap::passages).unwrap_or_default();
    for ((id, sent), passage) in (0..).zip(sent).zip(passages) {
        let acked = passage.acked.context("an ack was not seen")?;
        if !job.load.fails(id) {
            delivery_to_ack.push(acked - passage.delivered);
            publish_to_ack.push(acked - sent);
        }
    }
    Ok(Sample { messages: job.load.messages, usage, delivery_to_ack, publish_to_ack })
}

async fn consume(job: &Job) -> Result<Usage> {
    let program = match job.contender.is_shove() {
        true => "benches/shove/target/release/shove-bench".into(),
        false => env::current_exe()?,
    };
    let child = Command::new(&program)
        .env(JOB_VARIABLE, serde_json::to_string(job)?)
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot start {}", program.display()))?;
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "the consumer failed: {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
