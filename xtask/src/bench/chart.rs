//! The results as a bar chart.

use super::Row;

const LEFT: f64 = 130.0;
const BARS: f64 = 540.0;
const TOP: f64 = 44.0;
const ROW: f64 = 32.0;
const OURS: &str = "#1f6feb";
const PEER: &str = "#9aa4af";

/// An SVG with a pair of bars for each job that has a peer.
pub(super) fn draw(rows: &[Row]) -> String {
    let ratios: Vec<_> = rows
        .iter()
        .filter_map(|row| {
            Some((
                row.job,
                [row.ours.seconds / row.cp, row.peer?.seconds / row.cp],
            ))
        })
        .collect();
    let unit = BARS
        / ratios
            .iter()
            .flat_map(|(_, pair)| *pair)
            .fold(1.0, f64::max);
    let width = LEFT + BARS + 50.0;
    let height = TOP + ROW * ratios.len() as f64 + 10.0;
    let text = |x: f64, y: f64, anchor: &str, words: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
    };
    let bar = |x: f64, y: f64, len: f64, colour: &str| {
        format!(r#"<rect x="{x:.0}" y="{y:.0}" width="{len:.0}" height="12" fill="{colour}"/>"#)
    };
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(10.0, 18.0, "start", "Time, as a multiple of cp's"),
        bar(400.0, 8.0, 12.0, OURS),
        text(418.0, 18.0, "start", "reslice"),
        bar(480.0, 8.0, 12.0, PEER),
        text(498.0, 18.0, "start", "the framework's own tool"),
        format!(
            r#"<path d="M{:.0} {TOP}V{height}" stroke="black" stroke-dasharray="2 3"/>"#,
            LEFT + unit
        ),
        text(LEFT + unit, TOP - 6.0, "middle", "cp"),
    ];
    for (index, (job, pair)) in ratios.iter().enumerate() {
        let y = TOP + ROW * index as f64;
        parts.push(text(LEFT - 8.0, y + 17.0, "end", job));
        for (ratio, y, colour) in [(pair[0], y, OURS), (pair[1], y + 13.0, PEER)] {
            parts.push(bar(LEFT, y, ratio * unit, colour));
            parts.push(text(
                LEFT + ratio.max(1.0) * unit + 5.0,
                y + 10.0,
                "start",
                &format!("{ratio:.2}"),
            ));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
