//! The report as one HTML file, which draws its charts from the figures inside it.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    gauges::Reading,
    series::{Measured, Point},
    summary::Summary,
};

/// For one measure. More would only make the page slow.
const MOST_POINTS: usize = 1500;

pub fn render(summary: &Summary, measured: &Measured, readings: &[Reading]) -> anyhow::Result<String> {
    let readings: Vec<_> = readings.iter().step_by(readings.len() / MOST_POINTS + 1).collect();
    let data = json!({
        "summary": summary, "readings": readings,
        "milliseconds": thin_each(&measured.milliseconds), "bytes": thin_each(&measured.bytes),
    });
    // Only a `<` can end the script element early.
    Ok(include_str!("page.html").replace("FIGURES", &serde_json::to_string(&data)?.replace('<', "\\u003c")))
}

fn thin_each<K: Ord>(measures: &BTreeMap<K, Vec<Point>>) -> BTreeMap<&K, Vec<Point>> {
    measures.iter().map(|(name, points)| (name, thin(points))).collect()
}

/// Keeps the least, the middle and the greatest of each run of points, so no outlier is hidden.
fn thin(points: &[Point]) -> Vec<Point> {
    if points.len() <= MOST_POINTS {
        return points.to_vec();
    }
    let pick = |run: &[Point]| {
        let mut run = run.to_vec();
        run.sort_by(|a, b| a.1.total_cmp(&b.1));
        [run[0], run[run.len() / 2], run[run.len() - 1]]
    };
    points.chunks(points.len().div_ceil(MOST_POINTS / 3)).flat_map(pick).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_a_long_run_keeps_its_outlier() {
        let mut points: Vec<Point> = (0..100_001).map(|at| (at.into(), 1.0)).collect();
        points[77_777].1 = 900.0;
        let kept = thin(&points);
        assert!(kept.len() <= MOST_POINTS && kept.contains(&(77_777.0, 900.0)));
    }
}
