//! Imports run one way, in the order of the table in `docs/architecture.md`.

use std::{fs, path::Path};

use crate::fixture::names;

/// The first segment of each path that starts at `crate::`.
fn imports(source: &str) -> Vec<String> {
    let mut found = Vec::new();
    for rest in source.split("crate::").skip(1) {
        let mut group = String::new();
        let mut depth = 0;
        for letter in rest.chars() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            match depth {
                0 => break,
                1 if letter != '{' => group.push(letter),
                _ => {}
            }
        }
        let paths = if group.is_empty() { vec![rest] } else { group.split(',').collect() };
        let first = |path: &str| path.trim().chars().take_while(char::is_ascii_alphanumeric).collect();
        found.extend(paths.into_iter().map(first).filter(|name: &String| !name.is_empty()));
    }
    found
}

#[test]
fn a_module_imports_only_those_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let layers: Vec<_> = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    let mut checked = 0;
    for name in names(&root.join("src")).iter().filter(|name| !["bin", "lib.rs"].contains(&name.as_str())) {
        let level = layers.iter().position(|layer| *layer == name.trim_end_matches(".rs"));
        let below = &layers[level.unwrap_or_else(|| panic!("the table lacks {name}"))..];
        for file in walkdir::WalkDir::new(root.join("src").join(name)).into_iter().map(Result::unwrap) {
            if file.path().extension().is_some_and(|extension| extension == "rs") {
                for import in imports(&fs::read_to_string(file.path()).unwrap()) {
                    assert!(below.contains(&import.as_str()), "{} imports {import}", file.path().display());
                    checked += 1;
                }
            }
        }
    }
    assert!(checked > 100, "only {checked} imports were found");
}
