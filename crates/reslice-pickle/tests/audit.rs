//! Which pickles are data, and which are code. Each is written in protocol 0, where `cM\nN\n` names `M.N`.

use reslice_pickle::Audit;

fn audit(pickle: &str) -> Audit {
    let mut audit = Audit::default();
    let _ = audit.add(pickle.replace(' ', "\n").as_bytes(), &mut |_, _| {});
    audit
}

#[test]
fn code_is_found_under_every_spelling() {
    for (pickle, named) in [
        ("cbuiltins print (Vhello tR.", "builtins.print"),
        ("c__builtin__ eval .", "builtins.eval"),
        ("cposix getcwd )R.", "posix.getcwd"),
        ("ccommands getoutput .", "commands.getoutput"),
        ("c_thread start_new_thread .", "_thread.start_new_thread"),
        ("cos.path exists .", "os.path.exists"),
        ("(Vhello ibuiltins print .", "builtins.print"),
        // The result is dropped, or the pickle breaks off after the call.
        ("cbuiltins print )R0N.", "builtins.print"),
        ("cbuiltins print )R?", "builtins.print"),
        ("cfunctools partial (cbuiltins print tR.", "builtins.print"),
        ("ctorch os.getcwd .", "torch.os.getcwd"),
        ("ctorch.os getcwd .", "torch.os.getcwd"),
        ("cmine _socket.socket .", "mine._socket.socket"),
        ("cbuiltins getattr (cmine glob Vglob tR.", "mine.glob.glob"),
        (
            "cbuiltins getattr (cmine helper V__globals__ tR.",
            "mine.helper.__globals__",
        ),
        (
            "cargparse Namespace.__init__ .",
            "argparse.Namespace.__init__",
        ),
        (
            "cbuiltins getattr (cpathlib PosixPath Vtouch tR.",
            "pathlib.PosixPath.touch",
        ),
        (
            "cbuiltins getattr (cpathlib PosixPath )RVtouch tR.",
            "touch",
        ),
        (
            "cbuiltins getattr (cmine Net )Rcbuiltins str )RtR.",
            "computed name",
        ),
        (
            "cbuiltins getattr (cmine Net )RVrun tR)R.",
            "computed function",
        ),
        (
            "cfunctools partial (cbuiltins getattr tR.",
            "builtins.getattr",
        ),
        ("ctorch load .", "torch.load"),
        ("ctorch hub.load .", "torch.hub.load"),
        ("cmine torch.load .", "mine.torch.load"),
        (
            "ctorch.storage _load_from_bytes (cbuiltins bytearray )RtR.",
            "computed bytes",
        ),
        ("cdill._dill _create_function .", "dill"),
    ] {
        let code = audit(pickle).code;
        assert!(
            code.iter().any(|found| found.contains(named)),
            "{pickle}: {code:?}"
        );
    }
}

#[test]
fn data_and_other_modules_classes_pass() {
    for (pickle, classes) in [
        (
            "ccopy_reg _reconstructor (cargparse Namespace c__builtin__ object NtR.",
            &[][..],
        ),
        ("cpathlib._local PosixPath (Vrun tR.", &[]),
        ("cbuiltins getattr (csignal Signals VSIGTERM tR.", &[]),
        ("c_operator getitem (ctyping List cbuiltins int tR.", &[]),
        ("cfunctools partial (cmine warm_up tR.", &["mine.warm_up"]),
        (
            "cbuiltins getattr (c__main__ Role Vsystem tR.",
            &["__main__.Role", "__main__.Role.system"],
        ),
        ("cbuiltins getattr (cmine Net )RVeval tR.", &["mine.Net"]),
        (
            "cnumpy.random._pickle __randomstate_ctor )R.",
            &["numpy.random._pickle.__randomstate_ctor"],
        ),
    ] {
        let audit = audit(pickle);
        assert!(audit.code.is_empty(), "{pickle}: {:?}", audit.code);
        assert_eq!(Vec::from_iter(audit.classes), classes);
    }
}
