//! The links in the docs work on a git host, in the packaged crate and in rustdoc.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

/// The paths that `cargo package` would put in the crate.
fn packaged() -> BTreeSet<String> {
    let list = Command::new(env!("CARGO")).args(["package", "--list", "--allow-dirty", "--offline"]).output().unwrap();
    assert!(list.status.success(), "{}", String::from_utf8_lossy(&list.stderr));
    String::from_utf8(list.stdout).unwrap().lines().map(|path| path.replace('\\', "/")).collect()
}

/// A Markdown file without its code blocks.
struct Page(String);

impl Page {
    fn read(path: &str) -> Self {
        Self(fs::read_to_string(path).unwrap().split("```").step_by(2).collect())
    }

    /// The anchors that git hosts and rustdoc give to the headings.
    fn anchors(&self) -> Vec<String> {
        let headings = self.0.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
        let is_dropped = |c: char| !c.is_alphanumeric() && !" -_".contains(c);
        headings.map(|(_, text)| text.to_lowercase().replace(is_dropped, "").replace(' ', "-")).collect()
    }

    /// What stands between `open` and `close`, outside of code spans.
    fn enclosed(&self, open: &str, close: char) -> Vec<&str> {
        let starts = self.0.split('`').step_by(2).flat_map(|text| text.split(open).skip(1));
        starts.filter_map(|rest| Some(rest.split_once(close)?.0)).collect()
    }

    /// The targets of `[text](target)`.
    fn inline(&self) -> Vec<&str> {
        self.enclosed("](", ')')
    }

    /// The labels of `[text][label]`.
    fn references(&self) -> Vec<&str> {
        self.enclosed("][", ']')
    }

    /// `[label]: target`
    fn definitions(&self) -> BTreeMap<&str, &str> {
        self.0.lines().filter_map(|line| line.strip_prefix('[')?.split_once("]: ")).collect()
    }
}

fn is_relative(target: &str) -> bool {
    !target.contains("://")
}

/// The file and the anchor that a link in the page at `from` leads to.
fn resolve<'a>(from: &str, target: &'a str) -> (String, Option<&'a str>) {
    let (file, anchor) = target.split_once('#').map_or((target, None), |(file, anchor)| (file, Some(anchor)));
    let mut path: Vec<_> = from.split('/').collect();
    if !file.is_empty() {
        path.pop();
        for part in file.split('/') {
            if part != ".." || path.pop().is_none() {
                path.push(part);
            }
        }
    }
    (path.join("/"), anchor)
}

#[test]
fn each_relative_link_leads_to_a_packaged_file_and_heading() {
    let (packaged, mut checked, mut broken) = (packaged(), 0, Vec::new());
    for path in packaged.iter().filter(|path| path.ends_with(".md") && !path.starts_with("src/")) {
        let page = Page::read(path);
        let definitions = page.definitions();
        let undefined = page.references().into_iter().filter(|label| !definitions.contains_key(label));
        broken.extend(undefined.map(|label| format!("{path}: [{label}] is not defined")));
        for target in page.inline().into_iter().chain(definitions.into_values()).filter(|target| is_relative(target)) {
            let (file, anchor) = resolve(path, target);
            if !packaged.contains(&file) {
                broken.push(format!("{path}: {file} is not packaged"));
            } else if anchor.is_some_and(|anchor| !Page::read(&file).anchors().iter().any(|found| found == anchor)) {
                broken.push(format!("{path}: {target} names no heading"));
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn each_page_is_in_rustdoc_and_its_links_lead_to_the_same_places_there() {
    let (index, links) = (fs::read_to_string("src/manual/mod.rs").unwrap(), Page::read("src/manual/links.md"));
    let (links, mut broken) = (links.definitions(), Vec::new());
    let pages: Vec<_> =
        packaged().into_iter().filter(|path| path.starts_with("docs/") && path.ends_with(".md")).collect();
    for path in &pages {
        if !index.contains(&format!("[`{}`]", stem(path))) {
            broken.push(format!("{path} is not in src/manual/mod.rs"));
        }
        let page = Page::read(path);
        let works_inline =
            |target: &&str| target.starts_with('#') || target.ends_with(".png") || target.ends_with(".svg");
        for target in page.inline().into_iter().filter(|target| is_relative(target) && !works_inline(target)) {
            broken.push(format!("{path}: write the link to {target} as a reference, as src/manual/mod.rs explains"));
        }
        for (label, target) in page.definitions().into_iter().filter(|(_, target)| is_relative(target)) {
            let (file, anchor) = resolve(path, target);
            let module = if file.ends_with(".md") { "crate::manual" } else { "crate::manual::files" };
            let item =
                format!("{module}::{}{}", stem(&file), anchor.map_or(String::new(), |anchor| format!("#{anchor}")));
            if links.get(label) != Some(&item.as_str()) {
                broken.push(format!("src/manual/links.md needs `[{label}]: {item}`"));
            }
        }
    }
    assert!(!pages.is_empty() && broken.is_empty(), "{broken:#?}");
}

fn stem(path: &str) -> &str {
    std::path::Path::new(path).file_stem().unwrap().to_str().unwrap()
}
