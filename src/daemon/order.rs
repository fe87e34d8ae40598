//! Which checkpoint to score when several are waiting.

pub struct Mark {
    pub step: u64,
    /// Already on the curve, or about to be.
    pub done: bool,
    /// Wanted, and able to start now.
    pub ready: bool,
}

/// The newest, if it is newer than all that are done; else the one furthest from them, which halves the widest gap.
pub fn next(marks: &[Mark]) -> Option<usize> {
    let done: Vec<_> = marks.iter().filter(|mark| mark.done).map(|mark| mark.step).collect();
    let ready = || marks.iter().enumerate().filter(|(_, mark)| mark.ready);
    let distance = |step: u64| {
        let above = done.partition_point(|&other| other < step);
        done[above.saturating_sub(1)..done.len().min(above + 1)].iter().map(|other| other.abs_diff(step)).min()
    };
    let newest = ready().next_back().filter(|(_, mark)| Some(&mark.step) > done.last());
    newest.or_else(|| ready().max_by_key(|(_, mark)| distance(mark.step))).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_goes_first_and_then_the_widest_gap() {
        let mut marks: Vec<_> = (1..=9).map(|step| Mark { step, done: false, ready: true }).collect();
        let mut order = Vec::new();
        while let Some(index) = next(&marks) {
            (marks[index].done, marks[index].ready) = (true, false);
            order.push(marks[index].step);
        }
        assert_eq!(order, [9, 1, 5, 7, 3, 8, 6, 4, 2]);
    }
}
