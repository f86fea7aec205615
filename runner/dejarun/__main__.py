"""The entry point of `python -m dejarun`."""

try:
    from dejarun.cli import main
except ModuleNotFoundError as error:
    raise SystemExit(
        f"The commands need {error.name}, which dejarun-recorder leaves out. Install dejarun."
    ) from None

main()
