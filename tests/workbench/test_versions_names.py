"""A diff sees past renumbered names, and past nothing else."""

import re

import pytest

from workbench.versions import machine, names, written


def sass(text):
    lines = [line.strip() for line in re.split(r"[;\n]", text) if line.strip()]
    listed = [line if line.endswith(":") else f"  /*{16 * at:04x}*/  {line} ;" for at, line in enumerate(lines)]
    return machine.sass("\n".join(listed))


def amdgcn(text):
    """An instruction's `-> N` is the number of the one that it branches to."""
    listed = ["0000000000001600 <main>:"]
    for at, line in enumerate(text.split(";")):
        instruction, _, goal = line.strip().partition(" -> ")
        place = f" <main+0x{4 * int(goal):x}>" if goal else ""
        listed.append(f"\t{instruction}  // {0x1600 + 4 * at:012X}: BF8{at:05X}{place}")
    return machine.amdgcn("\n".join(listed))


def cuda(text):
    return names.temporaries([text], True, {"A_1", "A_2"})(text)


def ir(text):
    return names.temporaries([text], False, {"A_1", "A_2"})(text)


TWO = "S2R R0, SR_TID.X; S2R R1, SR_TID.Y; "
LOOP = "MOV R0, 0x1; MOV R1, 0x2; .L_x_1:\n STS [RZ], R0; MOV {}, R1; @PT BRA `(.L_x_1); EXIT"
WIDE = "LDS.128 R{0}, [RZ]; FADD R2, R{1}, 1; STS [RZ], R2"
TWO_LABELS = "$L__BB0_1:\n\tbar.sync 0;\n$L__BB0_2:\n\tbra $L__BB0_{};"
RENUMBERED = [
    (names.ptx, "\t.reg .b32 %r<3>;\n\tadd.s32 %r1, %r2, 1;", "\t.reg .b32 %r<9>;\n\tadd.s32 %r8, %r1, 1;"),
    (names.ptx, "$L__BB0_1:\n\tbra $L__BB0_1;", "$L__BB1_7:\n\tbra $L__BB1_7;"),
    (names.ptx, ".entry a(\n\tneg %r1;\n.entry b(\n\tneg %r1;", ".entry a(\n\tneg %r1;\n.entry b(\n\tneg %r2;"),
    (
        names.llvm,
        "top.1:\n  %t.2 = add i32 1, 2\n  br label %top.1",
        "top.4:\n  %t.9 = add i32 1, 2\n  br label %top.4",
    ),
    (cuda, "half_t run[2];\nuse(run);", "half_t run_2[2];\nuse(run_2);"),
    (ir, "for r_2 in unroll(4):\n    x = r_2", "for r in unroll(4):\n    x_3 = r"),
    # One register's two values move apart.
    (
        sass,
        "MOV R0, 0x1; STS [RZ], R0; MOV R0, 0x2; STS [RZ], R0",
        "MOV R4, 0x1; STS [RZ], R4; MOV R7, 0x2; STS [RZ], R7",
    ),
    (sass, WIDE.format(4, 5), WIDE.format(8, 9)),
    (sass, ".L_x_1:\n BRA `(.L_x_1)", ".L_x_5:\n BRA `(.L_x_5)"),
    (amdgcn, "v_mov_b32 v5, 1; ds_write_b32 v0, v5", "v_mov_b32 v9, 1; ds_write_b32 v0, v9"),
]
CHANGED = [
    (names.ptx, "\tmov %r1, 1;\n\tsub %r3, %r1, %r2;", "\tmov %r1, 1;\n\tsub %r3, %r2, %r1;"),
    (names.ptx, "\tadd.s32 %r1, %r2, 16;", "\tadd.s32 %r1, %r2, 32;"),
    (names.ptx, "\tmov %r1, %envreg1;", "\tmov %r1, %envreg2;"),
    (names.ptx, TWO_LABELS.format(1), TWO_LABELS.format(2)),
    (names.llvm, "  %t.1 = fadd float 1.5, 2.0", "  %t.1 = fadd float 1.6, 2.0"),
    (cuda, "int x = tl::wait_1();", "int x = tl::wait_2();"),
    (cuda, "int x = OWN_1;", "int x = OWN_2;"),
    (cuda, 'int x_1 = 0; printf("x_1");', 'int x_2 = 0; printf("x_2");'),
    (ir, "A_1 = 0", "A_2 = 0"),
    (ir, "x = 1\nx_2 = 2\nuse(x)", "x = 1\nx_2 = 2\nuse(x_2)"),
    (sass, TWO + "STS [R0], R1", TWO + "STS [R1], R0"),
    (sass, WIDE.format(4, 5), WIDE.format(4, 6)),
    # Only the store's width says that it reads these.
    (sass, "MOV R4, 0x1; MOV R5, 0x2; STS.64 [RZ], R4", "MOV R5, 0x1; MOV R4, 0x2; STS.64 [RZ], R4"),
    (sass, "NOVEL.128 R4; STS [RZ], R5", "NOVEL.128 R4; STS [RZ], R6"),
    (sass, LOOP.format("R0"), LOOP.format("R1")),
    (sass, TWO + "@P0 MOV R0, 0x1; STS [R1], R0", TWO + "@P0 MOV R2, 0x1; STS [R1], R2"),
    (sass, "LDS R0, [R1+0x10]", "LDS R0, [R1+0x20]"),
    # The numbers of the block along x and along y.
    (amdgcn, "s_addk_i32 s2, 1; v_mov_b32 v5, s2", "s_addk_i32 s3, 1; v_mov_b32 v5, s3"),
    (amdgcn, "s_barrier; s_nop 0; s_branch 1 -> 0", "s_barrier; s_nop 0; s_branch 1 -> 1"),
]  # fmt: skip


@pytest.mark.parametrize(("marked", "before", "after"), RENUMBERED)
def test_renumbering_is_no_change(marked, before, after):
    assert names.canonical(marked(before)) == names.canonical(marked(after))


@pytest.mark.parametrize(("marked", "before", "after"), CHANGED)
def test_a_real_change_is_never_taken_for_renumbering(marked, before, after):
    assert names.canonical(marked(before)) != names.canonical(marked(after))


def test_marks_keep_the_text_and_cannot_be_forged():
    text = 'int run_2 = 0; printf("\x1f1\x1e2\x1f");'
    assert [*map(names.text_of, cuda(text))] == ['int run_2 = 0; printf("␟1␞2␟");']


def test_the_mix_counts_every_instruction_of_inline_assembly_and_no_padding():
    ptx = "\t.reg .b32 %r<2>;\n\t// a b\n\t{ .reg .pred p; AGAIN: ld.shared::cta.v4.b32 {a, b}, [x]; @!p bra AGAIN; }"
    assert machine.mix("ptx", ptx) == {"ld.shared.v4": 1, "bra": 1}
    listing = "  /*00*/ @P0 LDG.E.128 R4, [R2.64] ;\n  /*10*/ FADD.FTZ R0, R4, R5 ;\n  /*20*/ NOP;"
    assert machine.mix("sass", listing) == {"LDG.128": 1, "FADD": 1}


def test_a_files_source_is_the_kernel_and_what_it_names():
    lines = [
        "import os",
        "SIZE = 4",
        "OTHER = 5",
        "def helper():",
        "  return SIZE",
        "@jit",
        "def kernel():",
        "  helper()",
    ]
    assert written.definitions([f"{line}\n" for line in [*lines, "def other(): pass"]], {8}) == [2, 4, 5, 6, 7, 8]
