"""The results of jobs as JUnit XML."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dejarun.common.document import with_remedy
from dejarun.common.results import CaseResult, Finding, JobResult, worst
from dejarun.common.text import printable
from dejarun.errors import ConfigError

_ELEMENTS = {"fail": "failure", "stale": "failure", "error": "error", "inconclusive": "error"}


def write_junit(
    file: Path, timed: Sequence[tuple[JobResult, float]], troubles: Sequence[str]
) -> None:
    """Write the results as a JUnit file.

    `troubles` are errors of the command itself, such as an alert that was not delivered.
    """
    root = Element("testsuites", name="dejarun")
    for result, seconds in timed:
        suite = _suite(root, result.job, [*result.cases, *_job_as_case(result)])
        suite.set("time", f"{seconds:.3f}")
    if troubles:
        findings = [Finding("run", "breaking", trouble) for trouble in troubles]
        _suite(root, "dejarun", [CaseResult("(run)", "error", findings)])
    _count(root)
    indent(root)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(tostring(root, "utf-8", xml_declaration=True) + b"\n")
    except OSError as error:
        raise ConfigError(
            f"--junit: {file} cannot be written ({error.strerror}). Name another file."
        ) from None


def _job_as_case(result: JobResult) -> list[CaseResult]:
    """A case that stands for the job itself, if one is needed.

    JUnit has no verdict for a suite, so a job's own status and findings need a case.
    """
    follows_cases = result.status == worst(case.status for case in result.cases)
    if result.cases and follows_cases and not result.findings:
        return []
    return [CaseResult("(job)", result.status, result.findings)]


def _suite(root: Element, name: str, cases: Sequence[CaseResult]) -> Element:
    suite = SubElement(root, "testsuite", name=printable(name))
    for case in cases:
        test = SubElement(suite, "testcase", classname=printable(name), name=printable(case.name))
        said = (f"{each.code}: {with_remedy(each).describe()}" for each in case.findings)
        details = printable("\n".join(said))
        if case.status != "pass":
            first = min(case.findings, key=lambda f: f.severity != "breaking", default=None)
            message = printable(first.message) if first else case.status
            verdict = SubElement(test, _ELEMENTS[case.status], type=case.status, message=message)
            verdict.text = details
        elif details:
            SubElement(test, "system-out").text = details
    _count(suite)
    return suite


def _count(element: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        element.set(attribute, str(len(list(element.iter(tag)))))
