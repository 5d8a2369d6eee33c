"""The ``fastrobust`` command. Results go to standard output, and all else to standard error."""

import json
import os
import shlex
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import fastrobust as fr
from fastrobust.checks import check_choice
from fastrobust.cli import catalogue, config, expressions, published, runs, tabulate
from fastrobust.cli import demo as demonstration
from fastrobust.cli import reproduce as reproduction
from fastrobust.cli.beside import Finished, beside, text_of_run
from fastrobust.cli.doctor import examine
from fastrobust.cli.subjects import Data, Model
from fastrobust.evaluation.request import text_of
from fastrobust.files import written
from fastrobust.tables import format_table
from fastrobust.training.folder import as_json
from fastrobust.training.loop import place

app = typer.Typer(
    help="Train image classifiers against attacks they never saw, and measure whether it worked.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overrides = Annotated[
    list[str] | None, Argument(help="key=value or section.key=value; none removes a key.")
]
_FORMATS = {".json": "json", ".csv": "csv", ".tex": "latex", ".html": "html"}
_FIGURES = ".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"


def _show(text: str) -> None:
    if os.environ.get("RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ:
        print(text.rstrip("\n"), flush=True)


def _listing(entries: dict[str, Any]) -> str:
    return format_table(("", ""), [*entries.items()], False).lstrip()


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A recipe's name, or a TOML file.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="By default runs/RECIPE,OVERRIDES.")] = None,
    json_: Json = False,
) -> None:
    """Train, then evaluate. After an interruption, the same command continues.

    \b
    Examples:
      fastrobust train atvr-cifar10 lam=0.3 seed=1
      fastrobust train atvr-cifar10 model=nets:build data=train.npz data.test=test.npz
      fastrobust train mine.toml eps=4/255 epochs=20 evaluate.limit=500 --out runs/mine
      torchrun --nproc-per-node 4 -m fastrobust train rex-cifar10
    """
    settings = config.Config.of(recipe, overrides or [])
    out = out or runs.usual_folder(recipe, settings.points)
    with redirect_stdout(sys.stderr):
        history, run = runs.train(settings, out)
    paper = run and beside({"here": [run]})
    result = {"out": out, "history": history, "report": run and run.report.data()}
    result["paper"] = paper and json.loads(paper.to_json())
    _show(
        as_json(result) if json_ else (f"{text_of_run(run)}\n" if run else "") + f"Saved in {out}"
    )


@app.command()
def reproduce(
    table: Annotated[str | None, Argument(help="A table's name, or a TOML file.")] = None,
    overrides: Overrides = None,
    list_: Annotated[bool, Option("--list", help="Only print each run's command.")] = False,
    json_: Json = False,
) -> None:
    """Train and evaluate every row of a paper's table, and print it. With no name, list them.

    Runs that are finished are not repeated, so the commands of --list can go to a cluster first.

    \b
    Examples:
      fastrobust reproduce atvr-1
      fastrobust reproduce rex-1 epochs=20 start=10 authors=true
      fastrobust reproduce atvr-6 --list
    """
    if table is None:
        listed = catalogue.descriptions("table")
        return _show(json.dumps(listed) if json_ else _listing(listed))
    rows = published.read_table(table)
    steps = reproduction.plan(rows, overrides or [])
    if list_:
        lines = [shlex.join(["fastrobust", "train", *step.words]) for step in steps]
        return _show(json.dumps(lines) if json_ else "\n".join(lines))
    with redirect_stdout(sys.stderr):
        summary = tabulate.summary(reproduction.reproduce(rows, steps))
    _show(summary.to_json() if json_ else str(summary))


@app.command()
def evaluate(
    model: Annotated[
        str, Option(help="An architecture, timm/NAME, a Hugging Face name, or module:function.")
    ],
    data: Annotated[str, Option(help="A data set's name, an .npz, a folder, or module:function.")],
    threat: Annotated[
        list[str] | None, Option(help="'Linf(8/255)', 'NAME=L2(0.5)' or linf=8/255. Repeatable.")
    ] = None,
    weights: Annotated[str | None, Option(help="A checkpoint, or a training run's folder.")] = None,
    classes: Annotated[
        int | None, Option(help="The model's, if not 10 or its publisher's.")
    ] = None,
    mean: Annotated[str | None, Option(help="The model's normalisation: 0.49,0.48,0.45.")] = None,
    std: Annotated[str | None, Option(help="With --mean. A run's weights carry both.")] = None,
    root: Annotated[str, Option(help="Where the named data sets are kept.")] = "data",
    size: Annotated[int | None, Option(help="Crop image files to this side.")] = None,
    grey: Annotated[bool, Option("--grey", help="Read image files with one channel.")] = False,
    suite: Annotated[Literal["fast", "autoattack"], Option(help="For bare threats.")] = "fast",
    limit: Annotated[int | None, Option(help="Use only the first so many samples.")] = None,
    batch_size: int = 256,
    precision: Literal["auto", "fp32", "bf16"] = "auto",
    device: Annotated[str | None, Option(help="By default a GPU, if there is one.")] = None,
    seed: int = 0,
    out: Annotated[Path | None, Option(help="A folder for the report, to resume from.")] = None,
    json_: Json = False,
) -> None:
    """Measure a model's accuracy under threats.

    \b
    Examples:
      fastrobust evaluate --model resnet18 --weights runs/mine --data cifar10 --threat linf=8/255
      fastrobust evaluate --model timm/resnet18.a1_in1k --data imagenet/val --threat l2=3
      fastrobust evaluate --model nets:build --weights net.pt --mean 0.5 --std 0.25 \\
          --data test.npz --threat 'StAdv(pixels=1)' --threat 'pgd=PGD(Linf(8/255), steps=20)'
    """
    named = [expressions.named_threat(text) for text in threat or []]
    threats = {name or text_of(value): value for name, value in named}
    if len(threats) < len(named):
        raise ValueError("Two threats have one name. Name them apart: 'wide=Linf(12/255)'.")
    statistics = (text and expressions.read(text) for text in (mean, std))
    with redirect_stdout(sys.stderr):
        network, transform = Model(model, classes, weights, *statistics).build(training=False)
        place(network, device or runs.usual_device())
        test = Data(data, None, root, size, grey).held_out(transform)
        options: dict[str, Any] = {"suite": suite, "limit": limit, "batch_size": batch_size}
        options |= {"precision": precision, "seed": seed, "out": out, "examples": out is not None}
        report = fr.evaluate(network, test, threats, distributed=True, **options)
    if report.clean < 1.5 / report.protocol["classes"]:
        warnings.warn(
            "Clean accuracy is near chance. Check the weights, the normalisation and the labels.",
            stacklevel=1,
        )
    _show(report.to_json() if json_ else str(report))


@app.command()
def report(
    folders: Annotated[list[str], Argument(help="Of runs or reports; NAME=FOLDER names a row.")],
    format: Annotated[
        Literal["text", "json", "csv", "latex", "html"] | None,
        Option(help="By default text, or what --out's ending says."),
    ] = None,
    out: Annotated[Path | None, Option(help="A file to write in place of printing.")] = None,
    protocol: Annotated[str | None, Option(help="Whose columns, if a run has several.")] = None,
    curves: Annotated[bool, Option("--curves", help="The accuracies during training.")] = False,
    json_: Json = False,
) -> None:
    """Show a saved report, or a table of several with the mean and deviation over seeds.

    An --out that ends in .png, .pdf or .svg gets a figure.

    \b
    Examples:
      fastrobust report runs/mine --out report.html
      fastrobust report runs/atvr-cifar10,* --out table.tex
      fastrobust report runs/atvr-cifar10,*lam=* --out sweep.pdf
      fastrobust report runs/rex-mnist-avg runs/rex-mnist-avg-rex --curves --out curves.png
      fastrobust report 'AT=runs/at-seed*' 'AT-VR=runs/vr-seed*'
    """
    kind = "json" if json_ else format or _FORMATS.get(out.suffix if out else "", "text")
    drawn = out is not None and out.suffix.lower() in _FIGURES
    if drawn and kind != "text":
        raise ValueError(f"{out} would hold a figure, and not {kind}. Use another ending.")
    table: Any = (
        tabulate.curves(folders) if curves else tabulate.runs_in(folders, kind == "html", protocol)
    )
    if drawn:
        rows = {folders[0]: [table]} if isinstance(table, Finished) else table
        (table if curves else tabulate.sweep(rows)).figure(out)
        return
    if isinstance(table, Finished):
        table = text_of_run(table) if kind == "text" else table.report
    elif not curves:
        table = tabulate.summary(table)
    if kind != "text" and not hasattr(table, f"to_{kind}"):
        raise ValueError(
            f"Curves cannot be {kind}. Use text, json or a figure."
            if curves
            else f"Only a single report can be {kind}. Use text, json, csv or latex."
        )
    if out and fr.evaluation.storage.is_index(out):
        raise ValueError(f"{out} is the index of a saved report. Use another file.")
    text = written(f"{table}\n" if kind == "text" else getattr(table, f"to_{kind}")(), out)
    if out is None:
        _show(text)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="Print this one's file.")] = None, json_: Json = False
) -> None:
    """List the recipes and the protocols, or print one to start a file of your own from.

    With --json, a recipe comes with all that it inherits.

    \b
    Examples:
      fastrobust recipes
      fastrobust recipes atvr-cifar10 > mine.toml
    """
    listed, protocols = map(catalogue.descriptions, ("recipe", "protocol"))
    if name is None:
        text = f"{_listing(listed)}\n\nProtocols, for protocol=NAME:\n{_listing(protocols)}"
        return _show(json.dumps(listed) if json_ else text)
    check_choice("The recipe", name, listed | protocols)
    kind = "recipe" if name in listed else "protocol"
    whole = config.Config.of(name, []).table if name in listed else catalogue.read(kind, name)
    _show(json.dumps(whole) if json_ else catalogue.texts(kind)[name])


@app.command()
def demo() -> None:
    """Train with AT and with AT-VR on real digits, and attack both. It takes about three minutes.

    \b
    Example:
      pip install mlxtend && fastrobust demo
    """
    demonstration.main()


@app.command()
def doctor(json_: Json = False) -> None:
    """Say what is built and which backend runs, and check its answers.

    \b
    Example:
      fastrobust doctor --json
    """
    found, healthy = examine()
    _show(json.dumps(found) if json_ else _listing(found))
    raise typer.Exit(not healthy)


def main() -> None:
    """Bad input ends in one message. FASTROBUST_DEBUG=1 shows its traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="fastrobust")
    except (ValueError, TypeError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("FASTROBUST_DEBUG"):
            raise
        sys.exit(f"Error: {error}")
