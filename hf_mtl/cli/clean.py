"""Copy a file with the best label in each row, beside the original one and a confidence."""

import argparse

from .audit import add_input_arguments, audit_arguments, input_files
from .console import library_messages
lazy from ..analysis.clean import clean
lazy from ..data.writing import check_output

add_arguments = add_input_arguments


def run(args: argparse.Namespace) -> None:
    check_output(args.output, input_files(args), overwrite=args.overwrite)
    with library_messages():
        given = audit_arguments(args)
        found = clean(args.file, **given)
    if given["args"].process_index == 0:
        found.save(args.output, inputs=input_files(args), overwrite=args.overwrite)
        filled = f", and {len(found.filled):,} blanks filled" * bool(found.filled)
        print(f"Wrote {len(found.rows):,} rows to {args.output}, with {len(found.changed):,} labels changed{filled}.")
        if not args.trusted:
            print("Without trusted rows, mistakes that are made consistently stay. See `hf-mtl audit --review 50`.")
