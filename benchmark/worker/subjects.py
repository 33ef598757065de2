"""Maps each class of case to the class of subject that builds and runs it in a worker."""

from benchmark.calls.cases import Case, TestCase
from benchmark.commands.advise.messages import EditedCase
from benchmark.commands.advise.worker.subject import EditedSubject
from benchmark.commands.model.worker.rewrite_subject import RewriteSubject
from benchmark.commands.overhead.rungs import RungCase
from benchmark.commands.overhead.worker.subject import RungSubject
from benchmark.commands.verify.worker.subject import ProblemSubject
from benchmark.correctness.messages import ProblemCase
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.measure.worker.subjects.model import ModelSubject
from benchmark.measure.worker.subjects.range import RangeSubject
from benchmark.measure.worker.subjects.test import TestSubject
from benchmark.models.cases import ModelCase, RewriteCase
from benchmark.models.range_cases import RangeCase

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
