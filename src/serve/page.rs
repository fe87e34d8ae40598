//! The page as one self-contained document, for the server and for a report.

use serde_json::Value;

/// In an order in which each comes after those whose values it uses as it loads.
const SCRIPTS: [&str; 13] = [
    include_str!("page/dom.js"),
    include_str!("page/format.js"),
    include_str!("page/source.js"),
    include_str!("page/view.js"),
    include_str!("page/runs.js"),
    include_str!("page/series.js"),
    include_str!("page/chart.js"),
    include_str!("page/cell.js"),
    include_str!("page/columns.js"),
    include_str!("page/grid.js"),
    include_str!("page/comparison.js"),
    include_str!("page/tasks.js"),
    include_str!("page/main.js"),
];

/// With `report`, the page takes its data from that instead of from a server.
pub fn document(report: &Value) -> String {
    // The modules become one, so each import must be a single line and their top-level names must differ.
    let script: Vec<_> =
        SCRIPTS.iter().flat_map(|script| script.lines()).filter(|line| !line.starts_with("import ")).collect();
    // Only `<` can end a script element, and in JSON it occurs only within strings.
    let data = report.to_string().replace('<', "\\u003c");
    include_str!("page/index.html")
        .replace("%NONCE%", &format!("{:032x}", rand::random::<u128>()))
        .replace("%STYLE%", include_str!("page/style.css"))
        .replace("%SCRIPT%", &script.join("\n"))
        .replace("%REPORT%", &data)
}
