//! The chart of arrivals. Each bar is a link to its span of time.

use std::time::Duration;

use maud::{Markup, html};

use super::parts::{counted, number, time};
use crate::dlq::{Stats, format_time};
use crate::ui::params::Params;

const MOST_BARS: u16 = 120;
/// With fewer, a burst would fill the whole chart and look like a steady stream.
const FEWEST_BARS: usize = 30;

pub fn arrivals(stats: &Stats, selection: &Params) -> Markup {
    let Some(arrivals) = stats.arrivals(MOST_BARS) else { return html! {} };
    let (peak, bars) = (arrivals.counts.iter().copied().max().unwrap_or(1), arrivals.counts.len().max(FEWEST_BARS));
    let start = |bar: usize| arrivals.start + bar as u64 * arrivals.step;
    let text = |bar| format_time(start(bar)).unwrap_or_default();
    let step = humantime::format_duration(Duration::from_secs(arrivals.step));
    html! {
        section.card.chart {
            header.title { h2 { "Arrivals" } span.muted.small { "At most " (number(peak)) " in " (step) } }
            figure {
                // The time fields of the filter do the same for the keyboard.
                svg viewBox={ "0 0 " (bars * 10) " 100" } preserveAspectRatio="none" aria-hidden="true" {
                    @for (bar, count) in arrivals.counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                        @let height = (count * 100 / peak).max(3);
                        @let after = format!(": {}", counted(*count, "message"));
                        a href=(selection.with("since", text(bar)).with("until", text(bar + 1)).link("failures"))
                            tabindex="-1" {
                            title data-time=(text(bar)) data-after=(after) { (text(bar)) (after) }
                            rect.slot x=(bar * 10) y="0" width="10" height="100" {}
                            rect.bar x=(bar * 10 + 1) y=(100 - height) width="8" height=(height) {}
                        }
                    }
                }
                figcaption.muted.small { (time(Some(start(0)))) (time(Some(start(bars)))) }
            }
        }
    }
}
