"""What a worker makes of each kind of case."""

from benchmark.core.advice import EditedCase
from benchmark.core.cases import Case, TestCase
from benchmark.core.model_cases import ModelCase, RewriteCase
from benchmark.core.range_cases import RangeCase
from benchmark.core.rungs import RungCase
from benchmark.core.trials import ProblemCase
from benchmark.worker.subjects.base import Subject
from benchmark.worker.subjects.call import CallSubject
from benchmark.worker.subjects.edited import EditedSubject
from benchmark.worker.subjects.model import ModelSubject
from benchmark.worker.subjects.problem import ProblemSubject
from benchmark.worker.subjects.range import RangeSubject
from benchmark.worker.subjects.rewrite import RewriteSubject
from benchmark.worker.subjects.rung import RungSubject
from benchmark.worker.subjects.test import TestSubject

SUBJECTS: dict[type[Case], type[Subject]] = {
    Case: CallSubject,
    RungCase: RungSubject,
    ModelCase: ModelSubject,
    RewriteCase: RewriteSubject,
    EditedCase: EditedSubject,
    ProblemCase: ProblemSubject,
    RangeCase: RangeSubject,
    TestCase: TestSubject,
}
