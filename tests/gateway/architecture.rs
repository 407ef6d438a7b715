//! The rules of `docs/design/architecture.md` that the compiler does not enforce, checked on the syntax of `src/`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{
    Attribute, ExprMethodCall, Ident, Item, ItemImpl, ItemMod, ItemUse, Macro, Meta, UseTree, Visibility,
    visit::{self, Visit},
};

const MAX_TOP_LEVEL_MODULES: usize = 16;

/// The top-level modules. Each may import only from those before it.
const IMPORT_ORDER: [&str; 16] = [
    "runtime",
    "stats",
    "policy",
    "protocol",
    "planner",
    "call",
    "balance",
    "upstream",
    "store",
    "telemetry",
    "layers",
    "app",
    "stack",
    "server",
    "lab",
    "cli",
];

/// What `lib.rs` re-exports, and from which module.
const REEXPORTS: [(&str, &str); 4] =
    [("Policy", "policy"), ("PolicyError", "policy"), ("Gateway", "server"), ("testing", "lab")];

/// The one module under `layers/` that is not a layer: the adapter to tower.
const ADAPTER: &str = "middleware";

/// A path from the crate's root, without the leading `crate`.
type ModulePath = Vec<String>;

/// The `#[cfg]` that an item is under, its own or an enclosing module's.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    #[default]
    Always,
    Sometimes,
    TestOnly,
}

impl Condition {
    fn of(attributes: &[Attribute]) -> Self {
        let conditions = attributes.iter().filter_map(|attribute| match &attribute.meta {
            Meta::List(list) if list.path.is_ident("cfg") && list.tokens.to_string() == "test" => Some(Self::TestOnly),
            Meta::List(list) if list.path.is_ident("cfg") => Some(Self::Sometimes),
            Meta::List(list) if list.path.is_ident("cfg_attr") && list.tokens.to_string().contains("path =") => {
                Some(Self::Sometimes)
            }
            _ => None,
        });
        conditions.max().unwrap_or_default()
    }
}

/// What the rules need to know of one file.
#[derive(Default)]
struct SourceFile {
    name: String,
    /// While visiting, this follows inline modules.
    module: ModulePath,
    condition: Condition,
    /// Every path that leads into this crate, in `use` items, code and macro arguments.
    imports: BTreeSet<ModulePath>,
    /// The names that `use` items bind to such paths.
    aliases: BTreeMap<String, ModulePath>,
    submodules: Vec<(ModulePath, Condition)>,
    types: Vec<(String, Condition)>,
    implements_service: bool,
    reads_timeline: bool,
}

impl SourceFile {
    fn parse(name: &str, text: &str) -> Self {
        let stem = name.trim_start_matches("src/").trim_end_matches(".rs").trim_end_matches("/mod");
        let module = if stem == "lib" { Vec::new() } else { stem.split('/').map(str::to_owned).collect() };
        let mut file = Self { name: name.to_owned(), module, ..Self::default() };
        file.visit_file(&syn::parse_file(text).unwrap_or_else(|error| panic!("{name}: {error}")));
        file
    }

    /// `None` for a path into another crate, or to something below the current module.
    fn resolve(&self, segments: &[String]) -> Option<ModulePath> {
        let mut path = match segments.first()?.as_str() {
            "crate" => Vec::new(),
            "self" | "super" => self.module.clone(),
            alias => return Some([self.aliases.get(alias)?, &segments[1..]].concat()),
        };
        for segment in segments {
            match segment.as_str() {
                "crate" | "self" => {}
                "super" => drop(path.pop()),
                _ => path.push(segment.clone()),
            }
        }
        Some(path)
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let extended = |name: &Ident| [prefix, &[name.to_string()]].concat();
        let (segments, rename) = match tree {
            UseTree::Path(path) => return self.add_use(&extended(&path.ident), &path.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add_use(prefix, tree)),
            UseTree::Name(name) => (extended(&name.ident), None),
            UseTree::Rename(name) => (extended(&name.ident), Some(name.rename.to_string())),
            UseTree::Glob(_) => ([prefix, &["*".to_owned()]].concat(), None),
        };
        if let Some(path) = self.resolve(&segments) {
            self.aliases.extend(rename.or_else(|| path.last().cloned()).map(|name| (name, path.clone())));
            self.imports.insert(path);
        }
    }

    /// The layer that this file belongs to.
    fn layer(&self) -> Option<&str> {
        self.module.get(1).filter(|_| self.module[0] == "layers").map(String::as_str)
    }
}

impl Visit<'_> for SourceFile {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        let outer = self.condition;
        self.condition = outer.max(Condition::of(&item.attrs));
        self.module.push(item.ident.to_string());
        self.submodules.push((self.module.clone(), self.condition));
        visit::visit_item_mod(self, item);
        self.module.pop();
        self.condition = outer;
    }

    fn visit_item(&mut self, item: &Item) {
        let declared = match item {
            Item::Struct(item) => Some((&item.ident, &item.attrs)),
            Item::Enum(item) => Some((&item.ident, &item.attrs)),
            Item::Union(item) => Some((&item.ident, &item.attrs)),
            Item::Trait(item) => Some((&item.ident, &item.attrs)),
            Item::Type(item) => Some((&item.ident, &item.attrs)),
            _ => None,
        };
        self.types.extend(declared.map(|(name, attrs)| (name.to_string(), self.condition.max(Condition::of(attrs)))));
        visit::visit_item(self, item);
    }

    fn visit_item_impl(&mut self, item: &ItemImpl) {
        let name = item.trait_.as_ref().and_then(|(_, path, _)| path.segments.last());
        self.implements_service |= name.is_some_and(|segment| segment.ident == "Service");
        visit::visit_item_impl(self, item);
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments: Vec<_> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        self.imports.extend(self.resolve(&segments));
        visit::visit_path(self, path);
    }

    fn visit_expr_method_call(&mut self, call: &ExprMethodCall) {
        self.reads_timeline |= call.method == "for_telemetry" && self.condition != Condition::TestOnly;
        visit::visit_expr_method_call(self, call);
    }

    /// A macro's arguments are not parsed, so paths are picked out of their text.
    fn visit_macro(&mut self, call: &Macro) {
        let text = call.tokens.to_string().replace(" ::", "::").replace(":: ", "::");
        for word in text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).filter(|word| word.contains("::")) {
            self.imports.extend(self.resolve(&word.split("::").map(str::to_owned).collect::<Vec<_>>()));
        }
        visit::visit_macro(self, call);
    }

    /// `pub(in crate::…)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

/// The library's files. `main.rs` is a crate of its own.
fn library() -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (mut folders, mut files) = (vec![root.join("src")], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.strip_prefix(root).unwrap().to_str().unwrap();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") && name != "src/main.rs" {
                files.push(SourceFile::parse(name, &fs::read_to_string(&path).unwrap()));
            }
        }
    }
    files
}

fn rank(module: &str) -> Option<usize> {
    let module = REEXPORTS.iter().find(|(name, _)| *name == module).map_or(module, |(_, home)| home);
    IMPORT_ORDER.iter().position(|listed| *listed == module)
}

fn misplaced_modules(files: &[SourceFile]) -> BTreeSet<String> {
    let declared = files.iter().flat_map(|file| &file.submodules).filter(|(path, _)| path.len() == 1);
    let modules: BTreeSet<_> = declared.map(|(path, _)| &path[0]).collect();
    let unlisted = modules.iter().filter(|module| !IMPORT_ORDER.contains(&module.as_str()));
    let too_many = (modules.len() > MAX_TOP_LEVEL_MODULES).then(|| format!("src/lib.rs: {} modules", modules.len()));
    unlisted.map(|module| format!("src/lib.rs: `{module}` has no place in IMPORT_ORDER")).chain(too_many).collect()
}

fn upward_imports(files: &[SourceFile]) -> BTreeSet<String> {
    let mut violations = BTreeSet::new();
    for file in files {
        let Some(own) = file.module.first().and_then(|module| rank(module)) else { continue };
        for path in file.imports.iter().filter(|path| path.first().and_then(|module| rank(module)) > Some(own)) {
            violations.insert(format!("{}: imports crate::{}", file.name, path[..path.len().min(2)].join("::")));
        }
    }
    violations
}

fn imports_between_layers(files: &[SourceFile]) -> BTreeSet<String> {
    let layers: BTreeSet<_> = files.iter().filter_map(SourceFile::layer).filter(|name| *name != ADAPTER).collect();
    let mut violations = BTreeSet::new();
    for file in files {
        let Some(own) = file.layer() else { continue };
        for path in &file.imports {
            if let [top, other, ..] = &path[..]
                && top == "layers"
                && other != own
                && layers.contains(other.as_str())
            {
                violations.insert(format!("{}: imports crate::layers::{other}", file.name));
            }
        }
    }
    violations
}

fn duplicate_type_names(files: &[SourceFile]) -> BTreeSet<String> {
    let modules: Vec<_> = files.iter().flat_map(|file| &file.submodules).collect();
    let mut declarations = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let enclosing = modules.iter().filter(|(path, _)| file.module.starts_with(path));
        // A file that no `mod` names is one that `#[path]` puts in the place of another.
        let is_declared = file.module.is_empty() || modules.iter().any(|(path, _)| *path == file.module);
        let least = if is_declared { Condition::Always } else { Condition::Sometimes };
        let inherited = enclosing.fold(least, |strictest, (_, condition)| strictest.max(*condition));
        for (name, condition) in file.types.iter().filter(|(_, own)| inherited.max(*own) != Condition::TestOnly) {
            declarations.entry(name).or_default().push((file, inherited.max(*condition)));
        }
    }
    // Alternatives of one type are each under a `#[cfg]`, in one module or in sibling modules.
    let are_alternatives = |places: &[(&SourceFile, Condition)]| {
        let parent = |file: &SourceFile| file.module.split_last().map(|(_, parent)| parent.to_vec());
        places.iter().all(|(file, condition)| *condition == Condition::Sometimes && parent(file) == parent(places[0].0))
    };
    let duplicates = declarations.iter().filter(|(_, places)| places.len() > 1 && !are_alternatives(places));
    duplicates
        .map(|(name, places)| {
            let mut names: Vec<_> = places.iter().map(|(file, _)| file.name.as_str()).collect();
            names.sort_unstable();
            format!("`{name}` is declared in {}", names.join(" and "))
        })
        .collect()
}

fn handwritten_services(files: &[SourceFile]) -> BTreeSet<String> {
    let layers = files.iter().filter(|file| file.layer().is_some_and(|layer| layer != ADAPTER));
    layers.filter(|file| file.implements_service).map(|file| format!("{}: implements `Service`", file.name)).collect()
}

fn timeline_readers(files: &[SourceFile]) -> BTreeSet<String> {
    let features =
        files.iter().filter(|file| file.layer() != Some("observe") && !file.name.starts_with("src/telemetry"));
    features.filter(|file| file.reads_timeline).map(|file| format!("{}: reads the timeline", file.name)).collect()
}

#[track_caller]
fn enforce(rule: &str, violations: BTreeSet<String>) {
    assert!(violations.is_empty(), "{rule}:\n  {}", Vec::from_iter(violations).join("\n  "));
}

#[test]
fn top_level_modules_are_few_and_ordered() {
    let rule = format!("src/ has at most {MAX_TOP_LEVEL_MODULES} top-level modules, each listed in {}", file!());
    enforce(&rule, misplaced_modules(&library()));
}

#[test]
fn imports_point_one_way() {
    let rule = format!("a module may import only from those before it in: {}", IMPORT_ORDER.join(", "));
    enforce(&rule, upward_imports(&library()));
}

#[test]
fn no_layer_imports_another() {
    enforce("a layer may not import another; move what they share into call/", imports_between_layers(&library()));
}

#[test]
fn no_two_types_share_a_name() {
    enforce("no two types may share a name; qualify one of them", duplicate_type_names(&library()));
}

#[test]
fn only_the_adapter_implements_service() {
    enforce("under layers/, only middleware.rs may implement tower's `Service`", handwritten_services(&library()));
}

#[test]
fn no_feature_reads_the_timeline() {
    enforce("only telemetry may read the timeline; use `Served` or `Attempts`", timeline_readers(&library()));
}

#[test]
fn each_rule_catches_what_it_forbids() {
    let files = [
        ("src/lib.rs", "mod call; mod layers; mod policy; mod extra;"),
        ("src/policy.rs", "use crate::{stats::Ewma, call::{self}}; struct Twice; #[cfg(test)] mod tests;"),
        ("src/policy/tests.rs", "struct Once; fn f() { assert!(super::super::store::is_up()); }"),
        ("src/call.rs", "struct Once; fn f(_: crate::Policy, _: crate::Gateway) { enum Twice {} }"),
        ("src/layers.rs", "mod a; mod b; mod middleware; #[cfg(unix)] struct Os; #[cfg(not(unix))] struct Os;"),
        ("src/layers/a.rs", "use super::{Item, middleware::Adapter, b::B}; impl tower::Service<()> for A {}"),
        (
            "src/layers/b.rs",
            "use crate::layers as all; mod inner { use super::B; } fn f() { all::a::f(t.for_telemetry()) }",
        ),
        ("src/layers/middleware.rs", "impl Service<()> for Adapter {}"),
    ]
    .map(|(name, text)| SourceFile::parse(name, text));
    let rules = [
        misplaced_modules,
        upward_imports,
        imports_between_layers,
        duplicate_type_names,
        handwritten_services,
        timeline_readers,
    ];
    assert_eq!(
        rules.iter().flat_map(|rule| rule(&files)).collect::<Vec<_>>(),
        [
            "src/lib.rs: `extra` has no place in IMPORT_ORDER",
            "src/call.rs: imports crate::Gateway",
            "src/policy.rs: imports crate::call",
            "src/policy/tests.rs: imports crate::store::is_up",
            "src/layers/a.rs: imports crate::layers::b",
            "src/layers/b.rs: imports crate::layers::a",
            "`Twice` is declared in src/call.rs and src/policy.rs",
            "src/layers/a.rs: implements `Service`",
            "src/layers/b.rs: reads the timeline",
        ]
    );
}
