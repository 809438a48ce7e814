//! Who may use a file, and from that, who may use what is made of it.

use std::collections::{BTreeSet, HashSet};

use crate::{Location, Result, Writer, parallel};

const READ: u32 = 4;
const WRITE: u32 = 2;
const ENTER: u32 = 1;

/// The permissions of a file or folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permissions {
    /// The bits as `chmod` takes them, such as `0o640`.
    pub mode: u32,
    /// Whom the group's bits apply to. Two files have the same text only if those are the same people.
    pub group: String,
}

/// The permissions that an output has to stay within. The default sets no limit, and the umask applies besides.
#[derive(Clone, Debug, Default)]
pub struct Privacy {
    /// Only the bits for reading and writing count.
    limits: BTreeSet<Permissions>,
}

impl Privacy {
    /// Keeps an output at `target` as private as each of `files`, which may also be folders or absent.
    ///
    /// A file is also as private as the folders above it. Those that hold the target too are left out, as they guard
    /// the output just as well.
    pub fn add(&mut self, files: &[Location], target: &Location) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        // The target's own name is not resolved, since a link there may be replaced.
        let target_folder = target.parent().canonical();
        let real_target = target.canonical();
        let target = if target.is_folder()? {
            &real_target
        } else {
            &target_folder
        };

        let mut seen = HashSet::new();
        let mut places = Vec::new();
        for file in files {
            let real = file.canonical();
            for path in real.path().ancestors() {
                let place = Location::new(real.store().clone(), path);
                if place.contains(target) || !seen.insert(place.to_string()) {
                    break;
                }
                places.push(place);
            }
        }
        self.limits
            .extend(parallel::map(&places, limit_of)?.into_iter().flatten());
        Ok(())
    }

    /// Takes from `file`, which an earlier run wrote, the permissions that go beyond these limits.
    pub fn restrict(&self, file: &Location) -> Result<()> {
        let Some(Writer::Folders(folders)) = file.store().writer() else {
            return Ok(());
        };
        let Some(permissions) = file.store().permissions(file.path())? else {
            return Ok(());
        };
        folders.remove_permissions(file.path(), self.forbidden_bits(&permissions.group))
    }

    /// Whether there is no limit.
    pub(crate) fn is_open(&self) -> bool {
        self.limits.is_empty()
    }

    /// The bits that a new file or folder may not have, if its own group is `group`.
    pub(crate) fn forbidden_bits(&self, group: &str) -> u32 {
        let mut for_group = READ | WRITE;
        let mut for_others = READ | WRITE;
        for limit in &self.limits {
            let group_bits = limit.mode >> 3 & 7;
            let other_bits = limit.mode & 7;
            if limit.group == group {
                for_group &= group_bits;
                for_others &= other_bits;
            } else {
                // Anyone may be inside or outside that other group.
                for_group &= group_bits & other_bits;
                for_others &= group_bits & other_bits;
            }
        }
        let with_enter = |bits: u32| if bits & READ == 0 { bits } else { bits | ENTER };
        0o077 & !(with_enter(for_group) << 3 | with_enter(for_others))
    }
}

fn limit_of(place: &Location) -> Result<Option<Permissions>> {
    let Some(permissions) = place.store().permissions(place.path())? else {
        return Ok(None);
    };
    if !place.is_folder()? {
        return Ok(Some(permissions));
    }
    // Whoever may enter a folder may do all that its files allow.
    let mode = (permissions.mode & 0o011) * (READ | WRITE);
    Ok(Some(Permissions {
        mode,
        ..permissions
    }))
}

#[test]
fn what_one_group_may_do_is_not_handed_to_another() {
    let forbidden = |mode, group| {
        let limits = [Permissions {
            mode,
            group: "lab".into(),
        }]
        .into();
        Privacy { limits }.forbidden_bits(group)
    };
    assert_eq!(forbidden(0o640, "lab"), 0o027);
    assert_eq!(forbidden(0o640, "staff"), 0o077);
    assert_eq!(forbidden(0o664, "staff"), 0o022);
    assert_eq!(forbidden(0o604, "staff"), 0o077);
}
