"""Lays out a command's help: its own options, the shared ones in sections, and an example."""

from typing import Any

from typer.core import TyperCommand

_SECTIONS = {
    "Reading files": "columns skip_bad_rows separator header decimal dates encoding adjacency "
    "label_lists",
    "Checkpoints": "resume init checkpoint_epochs checkpoint_seconds keep_checkpoints",
    "Running": "seed deterministic threads device workers timeout replicate grid bulk uva",
    "Printing": "as_json quiet help",
}


class Command(TyperCommand):
    """Click's context and formatter are `Any`: newer Typers have a private copy of Click."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = []
        for each in self.params:
            if each.param_type_name == "argument":
                pieces.append(_argument(each))
            elif each.required:
                pieces.append(f"{min(each.opts, key=len)} {each.metavar}")
        return [*pieces, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        options = {p.name: p.get_help_record(ctx) for p in parameters if p not in arguments}
        shared = {
            title: [options.pop(name) for name in names.split() if name in options]
            for title, names in _SECTIONS.items()
        }
        own = {
            "Arguments": [(_argument(each), each.help or "") for each in arguments],
            "Options": list(options.values()),
        }
        for title, rows in (own | shared).items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=min(26, formatter.width // 4))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        # Not wrapped, so that it can be pasted.
        formatter.write(f"\nExample:\n  {self.epilog}\n")


def _argument(parameter: Any) -> str:
    name = parameter.name.upper() + "..." * (parameter.nargs != 1)
    return name if parameter.required else f"[{name}]"
