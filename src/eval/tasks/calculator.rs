//! nanochat's calculator: Python's arithmetic, and `"text".count("part")`, printed as Python prints them.

use std::sync::LazyLock;

use regex::Regex;

#[derive(Clone, Copy)]
enum Number {
    Whole(i128),
    Real(f64),
}

use Number::{Real, Whole};

/// None if Python would fail, or if a whole number outgrows 128 bits.
pub fn evaluate(expression: &str) -> Option<String> {
    static COUNT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^ *(?:"([ .0-9A-Za-z_'()]*)"|'([ .0-9A-Za-z_"()]*)')\.count\( *(?:"([ .0-9A-Za-z_'()]*)"|'([ .0-9A-Za-z_"()]*)') *\) *$"#)
            .expect("a valid pattern")
    });
    let expression = expression.replace(',', "");
    if let Some((_, [text, part])) = COUNT.captures(&expression).map(|found| found.extract()) {
        return Some(text.matches(part).count().to_string());
    }
    let mut rest = Rest(&expression);
    Some(match rest.sum().filter(|_| rest.0.trim_matches(' ').is_empty())? {
        Whole(value) => value.to_string(),
        Real(value) => match format!("{value:?}").to_lowercase().split_once('e') {
            Some((digits, power)) => format!("{digits}e{:+03}", power.parse::<i32>().ok()?),
            None => format!("{value:?}").to_lowercase(),
        },
    })
}

/// What is left to read.
struct Rest<'a>(&'a str);

impl Rest<'_> {
    fn take(&mut self, signs: &[&'static str]) -> Option<&'static str> {
        let text = self.0.trim_start_matches(' ');
        let sign = signs.iter().find(|sign| text.starts_with(**sign))?;
        self.0 = &text[sign.len()..];
        Some(sign)
    }

    fn chain(&mut self, signs: &[&'static str], operand: fn(&mut Self) -> Option<Number>) -> Option<Number> {
        let mut value = operand(self)?;
        while let Some(sign) = self.take(signs) {
            value = apply(value, sign, operand(self)?)?;
        }
        Some(value)
    }

    fn sum(&mut self) -> Option<Number> {
        self.chain(&["+", "-"], |rest| rest.chain(&["*", "//", "/"], Self::factor))
    }

    fn factor(&mut self) -> Option<Number> {
        match self.take(&["+", "-", "("]) {
            Some("+") => self.factor(),
            Some("-") => apply(Whole(-1), "*", self.factor()?),
            Some(_) => self.sum().filter(|_| self.take(&[")"]).is_some()),
            None => {
                let (text, digits);
                text = self.0.trim_start_matches(' ');
                (digits, self.0) =
                    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
                // Python takes no leading zero on a whole number.
                let whole = || digits.parse().ok().filter(|&value| value == 0 || !digits.starts_with('0')).map(Whole);
                if digits.contains('.') { digits.parse().ok().map(Real) } else { whole() }
            }
        }
    }
}

fn apply(left: Number, sign: &str, right: Number) -> Option<Number> {
    let [a, b] = [left, right].map(|number| match number {
        Whole(value) => value as f64,
        Real(value) => value,
    });
    Some(match (left, sign, right) {
        (Whole(a), "+", Whole(b)) => Whole(a.checked_add(b)?),
        (Whole(a), "-", Whole(b)) => Whole(a.checked_sub(b)?),
        (Whole(a), "*", Whole(b)) => Whole(a.checked_mul(b)?),
        (Whole(a), "//", Whole(b)) => Whole(a.checked_div(b)? - i128::from(a % b != 0 && (a < 0) != (b < 0))),
        (_, "+", _) => Real(a + b),
        (_, "-", _) => Real(a - b),
        (_, "*", _) => Real(a * b),
        _ if b == 0.0 => return None,
        (_, "/", _) => Real(a / b),
        _ => Real(((a - a % b) / b).round() - f64::from(a % b != 0.0 && (a < 0.0) != (b < 0.0))),
    })
}

#[cfg(test)]
mod tests {
    use super::evaluate;

    #[test]
    fn results_are_printed_as_python_prints_them() {
        let cases = [
            ("6/2", "3.0"),
            (" 1,200 * (3 - -2)", "6000"),
            ("16-3-4", "9"),
            ("0.1+.2", "0.30000000000000004"),
            ("-7//2", "-4"),
            ("1//0.1", "9.0"),
            ("1/30000", "3.3333333333333335e-05"),
            ("100000000.*100000000", "1e+16"),
            ("'strawberry'.count(\"r\")", "3"),
        ];
        for (expression, printed) in cases {
            assert_eq!(evaluate(expression).as_deref(), Some(printed), "{expression}");
        }
        for failing in ["2**3", "1/0", "05+1", "2(3)", "(1", "", "1 2", "3%2", "1.2.3"] {
            assert_eq!(evaluate(failing), None, "{failing}");
        }
    }
}
