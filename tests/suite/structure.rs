//! The code against the table in `docs/architecture.md`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use regex::Regex;
use stepwatch::files::{children, name};

use crate::support::*;

/// For each row from the top, its modules and the crates that only they may use.
fn table() -> Vec<[Vec<String>; 2]> {
    let text = std::fs::read_to_string(repo("docs/architecture.md")).unwrap();
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(str::to_owned).collect();
    let rows = text.lines().filter(|line| line.starts_with("| `")).map(|line| line.split('|').collect::<Vec<_>>());
    rows.map(|cells| [quoted(cells[1]), quoted(cells[3])]).collect()
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.extension() {
        None => children(path).iter().flat_map(|child| sources(child)).collect(),
        Some(ending) => Vec::from_iter((ending == "rs" && !path.ends_with("tests.rs")).then(|| path.to_owned())),
    }
}

#[test]
fn imports_point_down_the_table_and_each_crate_stays_in_its_module() {
    let (table, path) = (table(), Regex::new(r"\bcrate::(?:(\w+)|\{([^}]*)\})").unwrap());
    let order: Vec<_> = table.iter().flat_map(|[modules, _]| modules).collect();
    let rank = |module: &str| {
        order.iter().position(|known| *known == module).unwrap_or_else(|| panic!("{module} is not in the table"))
    };
    let (mut found, mut breaches) = (BTreeSet::new(), BTreeSet::new());
    for top in children(&repo("src")).into_iter().filter(|top| !["lib.rs", "main.rs"].contains(&name(top).as_str())) {
        let module = name(&top).replace(".rs", "");
        for file in sources(&top) {
            let text = std::fs::read_to_string(&file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for named in path.captures_iter(code).map(|found| found.get(1).or(found.get(2)).unwrap().as_str()) {
                let is_barred =
                    |used: &&str| rank(used) < rank(&module) || module == "daemon" && ["eval", "model"].contains(used);
                breaches.extend(
                    named
                        .split(',')
                        .map(str::trim)
                        .filter(is_barred)
                        .map(|used| format!("{} uses {used}", file.display())),
                );
            }
            for [_, crates] in table.iter().filter(|[modules, _]| !modules.contains(&module)) {
                let is_used = |name: &&String| Regex::new(&format!(r"\b{name}::")).unwrap().is_match(code);
                breaches.extend(crates.iter().filter(is_used).map(|used| format!("{} uses {used}", file.display())));
            }
        }
        found.insert(module);
    }
    assert_eq!(breaches, BTreeSet::new());
    assert_eq!(found, order.into_iter().cloned().collect());
}

/// So that the simulation tests the very code that decides.
#[test]
fn decisions_touch_no_disk_clock_or_thread() {
    let impure = r"std::(fs|time|thread|process|env|net)|\b(files|layout|weights|hub)::|\bnow\(\)|\.(exists|is_dir|is_file|metadata|canonicalize)\(|HashMap|HashSet";
    let impure = Regex::new(impure).unwrap();
    for file in ["src/control", "src/history"].into_iter().flat_map(|module| sources(&repo(module))) {
        let text = std::fs::read_to_string(&file).unwrap();
        assert_eq!(impure.find(&text).map(|found| found.as_str()), None, "{}", file.display());
    }
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    for page in
        children(&repo("docs")).into_iter().chain([repo("README.md")]).filter(|page| name(page).ends_with(".md"))
    {
        for found in link.captures_iter(&std::fs::read_to_string(&page).unwrap()) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            assert!(target.exists(), "{}: {}", page.display(), &found[0]);
            let slug = |line: &str| {
                line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-").replace([',', '\'', '`'], "")
            };
            let has = |anchor: &str| {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && slug(line) == anchor)
            };
            assert!(found.get(2).is_none_or(|anchor| has(anchor.as_str())), "{}: {}", page.display(), &found[0]);
        }
    }
}
