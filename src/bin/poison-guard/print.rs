//! Turns results into text. All that comes from a message passes through [`printable`].

use std::fmt::{Debug, Write};
use std::time::Duration;

use lapin_poison_guard::dlq::{Entry, Stats, format_body, format_time, printable, printable_lines};
use serde::Serialize;
use serde_json::Value;

pub const CHART_WIDTH: u16 = 48;

pub fn json(value: &impl Serialize) -> String {
    printable(&serde_json::to_string(value).expect("all keys are text")).into()
}

pub fn time(seconds: Option<u64>) -> String {
    or_dash(&seconds.and_then(format_time))
}

pub fn or_dash(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

/// The name of an enum's variant.
pub fn lowercase(variant: impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

pub fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// The start of a text, on one line.
pub fn brief(text: &str, width: usize) -> String {
    match text.char_indices().nth(width) {
        Some((end, _)) => format!("{}…", printable(&text[..end])),
        None => printable(text).into(),
    }
}

pub fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = [head.map(Into::into)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(|cell| printable(&cell).into_owned())).collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: [usize; N] = std::array::from_fn(widest);
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// The largest `most` groups.
pub fn groups(stats: &Stats, most: usize) -> String {
    let groups = stats.groups();
    let rows = groups.iter().take(most).map(|group| {
        let (first, last, reason) = (time(group.first_seen), time(group.last_seen), or_dash(&group.sample_reason));
        let (class, cause, version) =
            (or_dash(&group.error_name), or_dash(&group.cause), or_dash(&group.consumer_version));
        [group.count.to_string(), class, cause, version, first, last, brief(&reason, 120)]
    });
    let table = table(["COUNT", "CLASS", "CAUSE", "VERSION", "FIRST SEEN", "LAST SEEN", "SAMPLE REASON"], rows);
    if groups.len() > most { format!("{table}\nand {} more groups", groups.len() - most) } else { table }
}

pub fn chart(stats: &Stats) -> Option<String> {
    let arrivals = stats.arrivals(CHART_WIDTH)?;
    let peak = *arrivals.counts.iter().max()?;
    let bar = |count: &u64| ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(count * 8).div_ceil(peak) as usize];
    let bars: String = arrivals.counts.iter().map(bar).collect();
    let step = humantime::format_duration(Duration::from_secs(arrivals.step));
    Some(format!("Arrivals since {}, {step} a bar, at most {peak}:\n{bars}", time(Some(arrivals.start))))
}

/// A line of `list`. The widths are fixed, so that no line has to wait for the others.
pub fn row([id, failed, cause, attempts, class, reason]: [&str; 6]) -> String {
    let (cause, class, reason) = (brief(cause, 40), brief(class, 200), brief(reason, 120));
    format!("{id:36}  {failed:20}  {cause:13}  {attempts:>8}  {class:32}  {reason}")
}

pub fn entry(entry: &Entry) -> String {
    let mut text = String::new();
    let mut field = |name: &str, value: &str| {
        let value = printable_lines(value).replace('\n', &format!("\n{:31}", ""));
        let _infallible = writeln!(text, "{}", format!("{:30} {value}", printable(name)).trim_end());
    };
    field("id", &entry.id.to_string());
    field("failed at", &time(entry.failed_at));
    field("queue", &or_dash(&entry.queue));
    field("cause", &or_dash(&entry.cause));
    field("class", &or_dash(&entry.error_name));
    field("reason", &or_dash(&entry.reason));
    let record = entry.to_json();
    for section in ["properties", "headers"] {
        field("", "");
        field(&format!("{section}:"), "");
        for (name, value) in record[section].as_object().into_iter().flatten() {
            let value = if let Value::String(text) = value { text } else { &value.to_string() };
            field(&format!("  {name}"), value);
        }
    }
    let (content, stored) = (entry.content(), entry.body().len());
    let decoded = if content == entry.body() { String::new() } else { format!(", decoded from {stored}") };
    format!("{text}\nbody, {} bytes{decoded}:\n{}", content.len(), format_body(&content, usize::MAX))
}
