//! Text from and for people.

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

/// Writes each character that a terminal would act on as `\u001b` and the like. Compact JSON keeps its meaning.
pub fn printable(text: &str) -> Cow<'_, str> {
    // The ranges hold the line separators, and the marks that reorder text.
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(acts) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 16);
    for c in text.chars() {
        if acts(c) { escaped.push_str(&format!("\\u{:04x}", u32::from(c))) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Like [`printable`], but keeps the line breaks.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// Hides the user and password of each URL.
pub fn without_passwords(text: &str) -> String {
    let hide = |line: &str| match (line.find("://"), line.rfind('@')) {
        (Some(scheme), Some(at)) if scheme < at => format!("{}://***{}", &line[..scheme], &line[at..]),
        _ => line.into(),
    };
    text.split_inclusive('\n').map(hide).collect()
}

/// An error and its sources, on one line.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| (*error).source()).map(ToString::to_string) {
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}

/// The last second of the year 9999, in Unix seconds.
pub(super) const LATEST: u64 = 253_402_300_799;

/// Unix seconds as an RFC 3339 time in UTC, or `None` past the year 9999.
pub fn format_time(seconds: u64) -> Option<String> {
    (seconds <= LATEST)
        .then(|| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string())
}

/// Reads an age such as `2h`, or what [`parse_time`] reads, as Unix seconds.
pub fn parse_moment(text: &str) -> Option<u64> {
    let age = || humantime::parse_duration(text).ok();
    parse_time(text).or_else(|| Some(crate::header::unix_time().saturating_sub(age()?.as_secs())))
}

/// Reads `2026-03-01`, `2026-03-01 14:30` or an RFC 3339 time as Unix seconds. With no offset it is UTC.
pub fn parse_time(text: &str) -> Option<u64> {
    let text = text.trim();
    let (clock, rest) = text.split_at_checked(text.len().min(19))?;
    // The offset of a time without seconds starts within these 19 bytes.
    let short = clock.get(16..).is_some_and(|seconds| !seconds.starts_with(':'));
    let (clock, rest) = if short { text.split_at(16) } else { (clock, rest) };
    let padding = match clock.len() {
        10 => " 00:00:00",
        16 => ":00",
        _ => "",
    };
    let local = humantime::parse_rfc3339_weak(&format!("{clock}{padding}")).ok()?;
    let local = local.duration_since(UNIX_EPOCH).ok()?.as_secs();
    // NServiceBus puts a colon before the fraction.
    let zone = rest.strip_prefix(['.', ':']).map_or(rest, |rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
    let offset = |digits: &str| {
        let number: u16 = Some(digits.replace(':', "")).filter(|digits| digits.len() == 4)?.parse().ok()?;
        Some(u64::from(number / 100 * 60 + number % 100) * 60)
    };
    match zone.trim_start() {
        "" | "Z" | "UTC" => Some(local),
        zone => match zone.split_at_checked(1)? {
            ("+", digits) => local.checked_sub(offset(digits)?),
            ("-", digits) => local.checked_add(offset(digits)?),
            _ => None,
        },
    }
}
