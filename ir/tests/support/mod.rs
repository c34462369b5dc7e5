//! Checks that imports between a crate's modules point one way. The passes crate uses it too.

use std::fs;
use std::path::{Path, PathBuf};

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect()
        }
        Err(_) => vec![path.to_owned()],
    }
}

fn get_first_identifier(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// The first segment of each path that follows `prefix` in `code`, also inside braces.
fn list_imported_names<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let list_names = |rest: &'a str| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap_or_default().split(',').collect(),
        None => vec![rest],
    };
    let names = code.split(prefix).skip(1).flat_map(list_names).map(get_first_identifier);
    names.filter(|name| !name.is_empty()).collect()
}

/// The module `name`, or the one that `lib.rs` exports `name` from, and the index of its layer.
fn find_module<'a>(name: &str, layers: &[&'a str], lib: &str) -> (usize, &'a str) {
    let mut modules = (layers.iter().enumerate())
        .flat_map(|(index, layer)| layer.split(' ').map(move |module| (index, module)));
    let exports = |module| list_imported_names(lib, &format!("use {module}::")).contains(&name);
    let found = modules.clone().find(|(_, module)| *module == name);
    found
        .or_else(|| modules.find(|(_, module)| exports(*module)))
        .unwrap_or_else(|| panic!("{name} is in no layer"))
}

/// Asserts that each top-level module imports only from the `layers` before its own. A layer is one
/// module, or several that are separated by spaces. Test code may import anything.
pub fn check_layers(layers: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let is_checked = |path: &PathBuf| !path.ends_with("lib.rs") && !path.ends_with("tests.rs");
    let mut violations = Vec::new();
    for path in list_source_files(&root).into_iter().filter(is_checked) {
        let relative = path.strip_prefix(&root).unwrap().to_string_lossy();
        let (own_layer, own_module) = find_module(get_first_identifier(&relative), layers, &lib);
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        for name in list_imported_names(&code, "crate::") {
            let (layer, module) = find_module(name, layers, &lib);
            if layer >= own_layer && module != own_module {
                violations.push(format!("{relative} imports {name}"));
            }
        }
    }
    assert_eq!(violations, [""; 0]);
}
