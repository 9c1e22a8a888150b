//! JSON as Python reads it, which is how the bench does.

use std::collections::BTreeMap;

use serde_json::{Value, value::RawValue};

/// Of a key that is there twice, the last counts. A value is not looked into until it is asked for.
pub type Object<'a> = BTreeMap<String, &'a RawValue>;

/// Spells out what Python writes and JSON forbids: numbers that are not finite, and half of a surrogate pair.
pub fn standardise(mut text: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix(r"\u")?.get(..4)?, 16).ok();
    let (mut standard, mut is_quoted) = (String::with_capacity(text.len()), false);
    while let Some(at) = text.find(|next| matches!(next, '"' | '\\') || !is_quoted && "NI-".contains(next)) {
        standard.push_str(&text[..at]);
        text = &text[at..];
        is_quoted ^= text.starts_with('"');
        let not_finite = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| text.starts_with(word));
        let (length, instead) = match (not_finite, unit(text), text.get(6..).and_then(unit)) {
            (Some(word), ..) => (word.len(), Some("null")),
            (_, Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, None),
            (_, Some(0xd800..0xe000), _) => (6, Some("\u{fffd}")),
            _ => (if text.starts_with(r"\\") || text.starts_with("\\\"") { 2 } else { 1 }, None),
        };
        standard.push_str(instead.unwrap_or(&text[..length]));
        text = &text[length..];
    }
    standard + text
}

/// Gives nothing for a key that is missing, or whose value is false to Python.
pub fn field(object: &Object, key: &str) -> serde_json::Result<Option<Value>> {
    let value = object.get(key).map(|raw| serde_json::from_str(raw.get())).transpose()?;
    Ok(value.filter(|value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Bool(true) => true,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated};

    use super::*;

    const ODD: &str = r#"{"a": [NaN, -Infinity, -1], "NaN\"\\": "\ud83d\ude00 \udc80 \\udc80 \ud83d"}"#;

    #[test]
    fn only_what_json_forbids_is_changed() {
        let expected =
            serde_json::json!({ "a": [null, null, -1], "NaN\"\\": "😀 \u{fffd} \\udc80 \u{fffd}" });
        assert_eq!(serde_json::from_str::<Value>(&standardise(ODD)).unwrap(), expected);
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn standard_json_comes_through_as_it_is(bytes in mutated(&[ODD.to_owned(), standardise(ODD)])) {
            let text = String::from_utf8_lossy(&bytes);
            let standard = standardise(&text);
            prop_assert!(serde_json::from_str::<Value>(&text).is_err() || standard == text);
        }
    }
}
