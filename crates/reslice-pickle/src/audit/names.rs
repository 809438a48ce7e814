//! Which names are data, which are other modules' classes, and which are code.

use std::collections::HashSet;
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// One of the standard library's data types.
    Data,
    /// Another module's, which a job needs back.
    Foreign,
    Code,
}

/// All of the standard library that may be named: data types, and the helpers that their own pickles call.
const DATA_TYPES: &[(&str, &str)] = &[
    ("argparse", "Namespace"),
    ("array", "array _array_reconstructor"),
    (
        "builtins",
        "bool bytearray bytes complex dict float frozenset int list object range set slice str tuple type",
    ),
    // Python 2's names, two constants, and `getattr`, each call of which is checked.
    (
        "builtins",
        "long unicode xrange Ellipsis NotImplemented getattr",
    ),
    ("_codecs", "encode"),
    (
        "collections",
        "ChainMap Counter OrderedDict UserDict UserList UserString defaultdict deque",
    ),
    ("copyreg", "_reconstructor __newobj__ __newobj_ex__"),
    ("datetime", "date datetime time timedelta timezone"),
    ("decimal", "Decimal"),
    ("fractions", "Fraction"),
    ("functools", "partial"),
    ("io", "BytesIO StringIO"),
    // A logger among a model's attributes or hyper-parameters.
    ("logging", "getLogger"),
    // The types `List[int]` and `int | None`, as omegaconf keeps them. Python 2 had `reduce` built in.
    ("operator", "getitem or_"),
    ("functools", "reduce"),
    ("builtins", "reduce"),
    (
        "pathlib",
        "Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath",
    ),
    ("random", "Random"),
    ("re", "_compile"),
    ("time", "struct_time"),
    ("types", "GenericAlias SimpleNamespace"),
    (
        "typing",
        "Any Callable Dict Iterable List Literal Mapping Optional Sequence Set Tuple Type Union",
    ),
    ("uuid", "SafeUUID UUID"),
    ("zoneinfo", "ZoneInfo ZoneInfo._unpickle"),
];

/// Enums, whose members may be named too.
const ENUMS: [(&str, &str); 2] = [("re", "RegexFlag"), ("signal", "Signals")];

/// Modules and functions of other libraries that load or run code which their arguments hold or point to.
const LOADERS: &str = "cloudpickle dill joblib.externals joblib.load joblib.numpy_pickle.load numpy.ctypeslib \
    numpy.distutils numpy.f2py numpy.lib._npyio_impl numpy.lib.npyio numpy.load numpy.loads numpy.testing \
    pandas.io.pickle pandas.read_pickle pip ray.cloudpickle setuptools torch._inductor.codecache torch._ops \
    torch._utils._import_dotted_name torch.classes torch.export.load torch.fx.graph_module torch.hub \
    torch.jit._serialization torch.jit.load torch.load torch.ops torch.package torch.save torch.serialization \
    torch.utils.bottleneck torch.utils.collect_env torch.utils.cpp_extension torch.utils.model_zoo yaml.load \
    yaml.unsafe_load";

/// Parts of the standard library that other modules import, and so offer under their own name: `torch.os`.
const REEXPORTED: &str = "Popen attrgetter builtins check_call check_output import_module importlib methodcaller os \
    pickle popen posix runpy shutil subprocess sys system";

/// `sys.stdlib_module_names` of Python 3.6 to 3.14, and Python 2's names. Those that start with `_` go without saying.
const STANDARD_MODULES: &str = "\
    BaseHTTPServer Bastion CGIHTTPServer ConfigParser Cookie Dialog DocXMLRPCServer FileDialog HTMLParser Queue \
    ScrolledText SimpleDialog SimpleHTTPServer SimpleXMLRPCServer SocketServer StringIO Tix Tkconstants Tkdnd \
    Tkinter UserDict UserList UserString abc aifc annotationlib antigravity anydbm argparse array ast asynchat \
    asyncio asyncore atexit audioop base64 bdb binascii binhex bisect builtins bz2 cPickle cProfile cStringIO \
    calendar cgi cgitb chunk cmath cmd code codecs codeop collections colorsys commands compileall compiler \
    compression concurrent configparser contextlib contextvars cookielib copy copy_reg copyreg crypt csv ctypes \
    curses dataclasses datetime dbhash dbm decimal difflib dircache dis distutils doctest dumbdbm dummy_thread \
    dummy_threading email encodings ensurepip enum errno exceptions faulthandler fcntl filecmp fileinput fnmatch \
    formatter fractions ftplib functools gc gdbm genericpath getopt getpass gettext glob graphlib grp gzip hashlib \
    heapq hmac html htmlentitydefs http httplib idlelib ihooks imaplib imghdr imp importlib imputil inspect io \
    ipaddress itertools json keyword lib2to3 linecache locale logging lzma macpath mailbox mailcap markupbase \
    marshal math md5 mimetypes mmap modulefinder msilib msvcrt multiprocessing mutex netrc new nis nntplib nt ntpath \
    nturl2path numbers opcode operator optparse os ossaudiodev parser pathlib pdb pickle pickletools pipes pkgutil \
    platform plistlib popen2 poplib posix posixfile posixpath pprint profile profiling pstats pty pwd py_compile \
    pyclbr pydoc pydoc_data pyexpat queue quopri random re readline repr reprlib resource rexec rlcompleter \
    robotparser runpy sched secrets select selectors sets sha shelve shlex shutil signal site smtpd smtplib sndhdr \
    socket socketserver spwd sqlite3 sre_compile sre_constants sre_parse ssl stat statistics string stringprep \
    struct subprocess sunau symbol symtable sys sysconfig syslog tabnanny tarfile telnetlib tempfile termios test \
    textwrap this thread threading time timeit tkColorChooser tkCommonDialog tkFileDialog tkFont tkMessageBox \
    tkSimpleDialog tkinter token tokenize tomllib trace traceback tracemalloc ttk tty turtle turtledemo types typing \
    unicodedata unittest urllib urllib2 urlparse user uu uuid venv warnings wave weakref webbrowser whichdb winreg \
    winsound wsgiref xdrlib xml xmlrpc xmlrpclib zipapp zipfile zipimport zlib zoneinfo";

/// What `name` is, which may have dots, in `module`.
pub(super) fn classify(module: &str, name: &str) -> Class {
    if is_data(modern(module), name) {
        return Class::Data;
    }
    let top = module.split('.').next().unwrap_or_default();
    let is_script = matches!(top, "__main__" | "__mp_main__");
    let is_private = top.starts_with('_') && !is_script;
    if top.is_empty()
        || is_private
        || is_standard(top)
        || leads_out(module, name)
        || is_loader(module, name)
    {
        return Class::Code;
    }
    Class::Foreign
}

/// The public name of a module in Python 3.
pub(super) fn modern(module: &str) -> &str {
    match module {
        "__builtin__" => "builtins",
        "copy_reg" => "copyreg",
        "_functools" => "functools",
        "_io" => "io",
        "_operator" => "operator",
        "pathlib._local" => "pathlib",
        other => other,
    }
}

/// Whether this is a name such as `__globals__`, which leads into the interpreter.
pub(super) fn is_special(name: &str) -> bool {
    name.starts_with("__") && name.ends_with("__")
}

fn is_data(module: &str, name: &str) -> bool {
    let (class, member) = name.split_once('.').unwrap_or((name, ""));
    let is_member = member
        .chars()
        .all(|letter| letter.is_ascii_uppercase() || letter.is_ascii_digit());
    DATA_TYPES
        .iter()
        .any(|(known, names)| *known == module && is_among(names, name))
        || (is_member && ENUMS.contains(&(module, class)))
}

fn is_standard(module: &str) -> bool {
    static MODULES: LazyLock<HashSet<&str>> =
        LazyLock::new(|| STANDARD_MODULES.split(' ').collect());
    MODULES.contains(module)
}

/// Whether the name reaches the standard library through another module.
fn leads_out(module: &str, name: &str) -> bool {
    let parts: Vec<&str> = name.split('.').collect();
    let holders = &parts[..parts.len() - 1];
    // The last part of a dotted name may be any word, as in the enum member `Role.system`.
    is_among(REEXPORTED, parts[0].trim_start_matches('_'))
        || module
            .split('.')
            .any(|part| is_among("builtins os posix subprocess sys", part))
        || holders
            .iter()
            .any(|part| is_standard(part.trim_start_matches('_')))
        || parts.iter().any(|part| is_special(part))
}

fn is_loader(module: &str, name: &str) -> bool {
    let full = format!("{module}.{name}");
    // DCP's metadata names a layout through this one.
    if full == "torch.serialization._get_layout" {
        return false;
    }
    // A module that imports torch offers `its.torch.load` too.
    let mut starts = [0]
        .into_iter()
        .chain(full.match_indices(".torch.").map(|(dot, _)| dot + 1));
    let is_under = |name: &str, loader: &str| {
        name.strip_prefix(loader)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let is_other_spelling = name.ends_with("_load_from_bytes")
        && (module, name) != ("torch.storage", "_load_from_bytes");
    is_other_spelling
        || starts.any(|start| {
            LOADERS
                .split(' ')
                .any(|loader| is_under(&full[start..], loader))
        })
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}
