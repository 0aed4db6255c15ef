//! Figures from runs, as Markdown tables and a chart.

use std::fmt::Write;
use std::time::Duration;

use crate::scenarios::Scenario;
use crate::work::{Contender, Usage};

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Rate,
    Parking,
    Release,
    Seconds,
    Cpu,
    Memory,
    Latency,
    HealthyP99,
}

/// One run. The latencies are those of healthy messages, and are taken only when messages trickle in.
pub struct Sample {
    pub messages: u64,
    pub usage: Usage,
    pub delivery_to_ack: Vec<Duration>,
    pub publish_to_ack: Vec<Duration>,
}

/// A contender's runs of a scenario.
pub struct Series<'a> {
    pub scenario: &'a Scenario,
    pub contender: Contender,
    pub samples: Vec<Sample>,
}

impl Measure {
    fn unit(self) -> &'static str {
        match self {
            Self::Rate => "messages a second",
            Self::Parking => "parked a second",
            Self::Release => "released a second",
            Self::Seconds => "seconds",
            Self::Cpu => "CPU µs a message",
            Self::Memory => "peak MiB",
            Self::Latency => "median µs, delivery to ack",
            Self::HealthyP99 => "healthy p99 µs, publish to ack",
        }
    }

    fn of(self, sample: &Sample) -> f64 {
        let (messages, usage) = (sample.messages as f64, &sample.usage);
        let micros = |time: &Duration| time.as_secs_f64() * 1e6;
        match self {
            Self::Rate => messages / usage.wall.as_secs_f64(),
            Self::Parking => messages / usage.parking.as_secs_f64(),
            Self::Release => messages / (usage.wall - usage.parking).as_secs_f64(),
            Self::Seconds => usage.wall.as_secs_f64(),
            Self::Cpu => micros(&usage.cpu) / messages,
            Self::Memory => usage.peak_kib as f64 / 1024.0,
            Self::Latency => quantile(sample.delivery_to_ack.iter().map(micros), 0.5),
            Self::HealthyP99 => quantile(sample.publish_to_ack.iter().map(micros), 0.99),
        }
    }
}

impl Series<'_> {
    fn quantile(&self, measure: Measure, q: f64) -> f64 {
        quantile(self.samples.iter().map(|sample| measure.of(sample)), q)
    }

    fn median(&self, measure: Measure) -> f64 {
        self.quantile(measure, 0.5)
    }

    /// Each round is compared by itself, since the machine's speed drifts from one to the next.
    fn ratio_to(&self, other: &Self, measure: Measure) -> String {
        let rounds = self.samples.iter().zip(&other.samples);
        let ratios = rounds.map(|(own, other)| measure.of(own) / measure.of(other));
        let [least, median, most] = [0.0, 0.5, 1.0].map(|q| figure(quantile(ratios.clone(), q)));
        format!("{median} ({least}–{most})")
    }
}

/// Interpolated between neighbours, and NaN if there are no values.
fn quantile(values: impl Iterator<Item = f64>, q: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let rank = q * values.len().saturating_sub(1) as f64;
    let at = |rank: f64| values.get(rank as usize).copied().unwrap_or(f64::NAN);
    at(rank) + (at(rank.ceil()) - at(rank)) * rank.fract()
}

/// To three significant digits.
fn figure(value: f64) -> String {
    let exponent = value.log10().floor() as i32 - 2;
    let step = 10f64.powi(exponent);
    format!("{:.*}", exponent.clamp(-6, 0).unsigned_abs() as usize, (value / step).round() * step)
}

fn by_scenario<'a, 'b>(results: &'a [Series<'b>]) -> impl Iterator<Item = &'a [Series<'b>]> {
    results.chunk_by(|a, b| a.scenario.name == b.scenario.name)
}

pub fn print_figures(results: &[Series]) {
    println!("| Scenario | Measure | Consumer | Messages | Median | Range | First ÷ this, by round |");
    println!("|---|---|---|--:|--:|--:|--:|");
    for rivals in by_scenario(results) {
        let scenario = rivals[0].scenario;
        for &measure in scenario.measures {
            for (n, series) in rivals.iter().enumerate() {
                let [least, median, most] = [0.0, 0.5, 1.0].map(|q| figure(series.quantile(measure, q)));
                let (name, unit, ratio) = match n {
                    0 => (scenario.name, measure.unit(), String::new()),
                    _ => ("", "", rivals[0].ratio_to(series, measure)),
                };
                let label = series.contender.label();
                let messages = scenario.load_for(series.contender).messages;
                println!("| {name} | {unit} | {label} | {messages} | {median} | {least}–{most} | {ratio} |");
            }
        }
    }
}

/// An SVG of the median rates, each scenario on a scale of its own.
pub fn chart(results: &[Series]) -> Result<String, std::fmt::Error> {
    let (mut shapes, mut y) = (String::new(), 4);
    for rivals in by_scenario(results).filter(|r| r[0].scenario.measures.contains(&Measure::Rate)) {
        let (name, unit) = (rivals[0].scenario.name, Measure::Rate.unit());
        y += 26;
        writeln!(shapes, r#"<text x="12" y="{y}" font-weight="bold">{name}, {unit}</text>"#)?;
        let best = quantile(rivals.iter().map(|series| series.median(Measure::Rate)), 1.0);
        for series in rivals {
            y += 22;
            let (label, rate) = (series.contender.label(), series.median(Measure::Rate));
            let fill = if series.contender.is_guard() { "#d9480f" } else { "#adb5bd" };
            let (width, top) = ((440.0 * rate / best).ceil(), y - 13);
            writeln!(shapes, r#"<text x="192" y="{y}" text-anchor="end">{label}</text>"#)?;
            writeln!(shapes, r#"<rect x="200" y="{top}" width="{width}" height="17" fill="{fill}"/>"#)?;
            writeln!(shapes, r#"<text x="{}" y="{y}">{}</text>"#, 206.0 + width, figure(rate))?;
        }
        y += 10;
    }
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="710" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{shapes}</svg>
"#,
        y + 8
    ))
}
