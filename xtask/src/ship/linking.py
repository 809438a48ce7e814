"""Fails if a Linux download needs more of the user's system than it promises.

Usage: linking.py static BINARY
       linking.py manylinux WHEEL OLDEST_GLIBC
"""

import io
import sys
import zipfile

from elftools.elf.elffile import ELFFile

GLIBC_LIBRARIES = ("libc.so", "libdl.so", "libm.so", "libpthread.so", "librt.so", "libutil.so", "ld-linux")
NO_VERSION = ("VER_NDX_LOCAL", "VER_NDX_GLOBAL")


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(problem)


def libraries(elf: ELFFile) -> list[str]:
    return [tag.needed for segment in elf.iter_segments("PT_DYNAMIC") for tag in segment.iter_tags("DT_NEEDED")]


def numbers(version: str) -> list[int]:
    return [int(part) for part in version.removeprefix("GLIBC_").split(".")]


def static(binary: str) -> None:
    with open(binary, "rb") as file:
        elf = ELFFile(file)
        require(not list(elf.iter_segments("PT_INTERP")), f"{binary} needs a dynamic loader")
        require(not libraries(elf), f"{binary} needs {libraries(elf)}")
        # An older glibc keeps its DNS client in a library that even a static program loads.
        has_dns = elf.get_section_by_name(".symtab").get_symbol_by_name("_nss_dns_gethostbyname4_r")
        require(has_dns, f"{binary} has no DNS client of its own: build it with glibc 2.34 or later")
    print("the binary is static, and has its own DNS client")


def manylinux(wheel: str, oldest_glibc: str) -> None:
    require(f"manylinux_{oldest_glibc.replace('.', '_')}_" in wheel, f"{wheel} has the wrong tag")
    with zipfile.ZipFile(wheel) as archive:
        [module] = [name for name in archive.namelist() if ".so" in name]
        elf = ELFFile(io.BytesIO(archive.read(module)))

    for library in libraries(elf):
        require(library.startswith(GLIBC_LIBRARIES), f"{module} needs {library}")
    for _, versions in elf.get_section_by_name(".gnu.version_r").iter_versions():
        for version in versions:
            require(numbers(version.name) <= numbers(oldest_glibc), f"{module} needs {version.name}")

    # The C code saw this machine's headers. A call that the old glibc lacks gets no version, so auditwheel passes it.
    symbol_versions = elf.get_section_by_name(".gnu.version")
    for index, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols()):
        is_needed = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
        if is_needed and symbol_versions.get_symbol(index)["ndx"] in NO_VERSION:
            require(symbol.name.startswith(("Py", "_Py")), f"{module} needs {symbol.name}, which that glibc lacks")
    print(f"the wheel needs only Python and glibc {oldest_glibc}")


if __name__ == "__main__":
    {"static": static, "manylinux": manylinux}[sys.argv[1]](*sys.argv[2:])
