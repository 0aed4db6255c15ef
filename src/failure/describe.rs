//! Puts an error into bounded words.

use std::error::Error;
use std::fmt::{self, Write};
use std::io;

use super::mark::{Mark, Marked};
use super::{DecodeError, chain};

pub(super) const REASON_CHARS: usize = 500;
pub(super) const DETAIL_CHARS: usize = 8000;
const NAME_CHARS: usize = 100;
const NAME_WORDS: usize = 6;

/// Formats at most `limit` characters, and stops the formatting there, so a huge error costs no more than a small one.
pub(super) fn bounded(limit: usize, arguments: fmt::Arguments<'_>) -> String {
    struct Bounded(String, usize);
    impl Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let cut = text.char_indices().nth(self.1).map(|(index, _)| index);
            let kept = &text[..cut.unwrap_or(text.len())];
            self.0.push_str(kept);
            self.1 -= kept.chars().count();
            cut.map_or(Ok(()), |_| Err(fmt::Error))
        }
    }
    let mut text = Bounded(String::new(), limit);
    if text.write_fmt(arguments).is_err() {
        text.0.pop();
        text.0.push('…');
    }
    text.0
}

/// The error and its sources on one line.
pub(super) fn reason(error: &(dyn Error + 'static)) -> String {
    let mut reason = String::new();
    for link in chain(error).filter(|link| !link.is::<Mark>()) {
        let text = bounded(REASON_CHARS, format_args!("{link}"));
        // Many errors repeat their source's words.
        if reason.is_empty() {
            reason = text;
        } else if !reason.ends_with(&text) {
            reason = bounded(REASON_CHARS, format_args!("{reason}: {text}"));
        }
    }
    reason
}

/// What to log in place of an error that may quote the body. A handler may parse JSON itself.
pub(super) fn without_values(error: &(dyn Error + 'static)) -> Option<String> {
    let json = error.downcast_ref::<serde_json::Error>().filter(|error| error.is_data());
    let json = json.map(|at| ("JSON does not fit its schema", Some((at.line(), at.column()))));
    let (summary, position) =
        json.or_else(|| error.downcast_ref::<DecodeError>().map(|e| (&*e.summary, e.position)))?;
    Some(position.map_or_else(|| summary.into(), |(line, column)| format!("{summary}, at line {line} column {column}")))
}

/// A short, stable name such as `AppError::OutOfStock`, from the type's name and the start of the `Debug` form. An
/// error that is only text has none.
pub(super) fn name(error: &(dyn Error + 'static), type_name: &'static str) -> Option<String> {
    let fallback = short(type_name);
    let mut known = Some(fallback);
    for link in chain(error) {
        if let Some(mark) = link.downcast_ref::<Mark>() {
            known = Some(short(mark.type_name));
        } else if let Some(error) = link.downcast_ref::<DecodeError>() {
            return Some(error.name.into());
        } else if let Some(error) = link.downcast_ref::<io::Error>() {
            return Some(format!("io::{:?}", error.kind()));
        } else if let Some(error) = link.downcast_ref::<serde_json::Error>() {
            return Some(format!("serde_json::{:?}", error.classify()));
        } else if !link.is::<Marked>() {
            // A boxed error's type says nothing of what is inside.
            let known = known.take().filter(|name| !matches!(*name, "anyhow::Error" | "Report" | "Box"));
            match (known, variant(link)) {
                (Some(name), Some(variant)) if !name.ends_with(&variant) => return Some(format!("{name}::{variant}")),
                (Some(name), _) => return Some(name.into()),
                (None, Some(variant)) => return Some(variant),
                (None, None) => {}
            }
        }
    }
    None
}

/// The words of the innermost error, which no context changes.
pub(super) fn root_text(error: &(dyn Error + 'static)) -> String {
    bounded(REASON_CHARS, format_args!("{}", chain(error).last().unwrap_or(error)))
}

/// A name such as `Error::card_was_declined`, for an error that is only text.
///
/// The format string is gone by now, so this keeps what looks like prose. What follows a colon, stands in quotes or
/// brackets, or has a digit, a capital or a sign in it is taken for a value. So is a text of one word.
pub(super) fn name_of_text(text: &str) -> String {
    let mut closing = None;
    let mut words = Vec::new();
    for (index, token) in text.lines().next().unwrap_or_default().split_whitespace().enumerate() {
        let word = token.trim_end_matches([',', '.', ';', ':', '!', '?']);
        let pairs = [('"', '"'), ('\'', '\''), ('`', '`'), ('(', ')'), ('[', ']'), ('{', '}'), ('<', '>')];
        // An apostrophe inside a word opens nothing.
        let opened = pairs.iter().find_map(|&(open, close)| {
            let (before, rest) = word.split_once(open)?;
            (open != '\'' || before.is_empty()).then_some((close, rest))
        });
        if let Some((close, rest)) = closing.map(|close| (close, word)).or(opened) {
            closing = (!rest.contains(close)).then_some(close);
        } else {
            let prose = |(at, c): (usize, char)| c.is_lowercase() || c == '\'' || (at + index == 0 && c.is_uppercase());
            if (1..=20).contains(&word.chars().count()) && word.char_indices().all(prose) {
                words.push(word.to_lowercase().replace('\'', ""));
            }
        }
        if words.len() == NAME_WORDS || (closing.is_none() && token.ends_with(':')) {
            break;
        }
    }
    if words.len() < 2 { "Error".into() } else { bounded(NAME_CHARS, format_args!("Error::{}", words.join("_"))) }
}

/// The last segment of a type's path, and for the many types called `Error` the crate before it.
fn short(type_name: &str) -> &str {
    let path = type_name.split('<').next().unwrap_or(type_name);
    let last = path.rsplit("::").next().unwrap_or(path);
    if last == "Error" { path } else { last }
}

/// The identifier that a derived `Debug` starts with. Free text and anyhow's or eyre's context have none.
fn variant(error: &(dyn Error + 'static)) -> Option<String> {
    let mut debug = bounded(NAME_CHARS, format_args!("{error:?}"));
    let end = debug.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | ':')).unwrap_or(debug.len());
    let (path, rest) = debug.split_at(end);
    let derived = path.rsplit("::").next()?.starts_with(|c: char| c.is_ascii_uppercase())
        && !path.ends_with(':')
        && (rest.is_empty() || rest.starts_with('(') || rest.starts_with(" {"));
    let context = path == "Error" && (rest.starts_with(" { context:") || rest.starts_with(" { msg:"));
    // anyhow gives the context of a `None` as it is, and one word with a digit in it is most likely an id.
    let id = rest.is_empty()
        && path.contains(|c: char| c.is_ascii_digit())
        && debug == bounded(NAME_CHARS, format_args!("{error}"));
    debug.truncate(end);
    (derived && !context && !id).then_some(debug)
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;
    use crate::{Class, Failure, ResultExt};

    fn failure(error: anyhow::Error) -> Failure {
        Failure::of_error(&*error, "anyhow::Error", Class::Unknown)
    }

    #[test]
    fn an_error_of_text_is_named_by_its_words_whatever_its_values_and_its_context() {
        let uuid = uuid::Uuid::now_v7().to_string();
        let ids =
            ["7", "-1.5", "cus_Nf", "ACME", "Ann Lee", "a@b.example", "/srv/x", "\"two words\"", "'a b'", "Some(a b)"];
        for id in ids.into_iter().chain([&*uuid, ""]) {
            let declined = || anyhow!("card {id} was declined");
            let marked = Err::<(), _>(declined()).context("paying order 7").non_retryable().unwrap_err();
            for error in [declined(), declined().context("cannot pay"), marked.into()] {
                assert_eq!(failure(error).name, "Error::card_was_declined", "{id}");
            }
            assert_eq!(failure(anyhow!("Customer {id} isn't known: ann")).name, "Error::customer_isnt_known", "{id}");
        }
        assert_eq!(name_of_text("ann"), "Error");
        assert_eq!(name_of_text("a b c d e f g"), "Error::a_b_c_d_e_f");
    }

    #[test]
    fn what_is_redacted_from_the_text_leaves_the_name_too() {
        let mut failure = failure(anyhow!("the password swordfish is wrong"));
        failure.rewrite(|text| text.replace("swordfish", "***"));
        assert_eq!(failure.name, "Error::the_password_is_wrong");
    }
}
