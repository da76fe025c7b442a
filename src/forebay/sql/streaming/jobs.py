"""The statements that start and stop jobs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

from sqlglot import exp

from forebay.catalog.job import Job
from forebay.errors import InvalidError, NotFoundError
from forebay.read.feed import Feed
from forebay.sql.session import Output, Session
from forebay.sql.streaming import shape
from forebay.sql.streaming.pipeline import Pipeline
from forebay.sql.words import Words


def start(session: Session, text: str, insert: exp.Insert, params: Sequence[Any]) -> Output:
    """The statement of a stopped job resumes it, so that no row is written twice."""
    warehouse = session.warehouse
    if not all(map(_can_be_stored, params)):
        raise InvalidError("a job's parameters must be text, numbers or booleans. Use literals.")
    with session.jobs.paused():
        pipeline = Pipeline(session, insert, params)
        source = pipeline.tables[1]
        point = shape.starting_point(session, shape.source_of(pipeline.select))
        job = Job(
            id=str(warehouse.catalog.next_job),
            statement=text.strip().rstrip("; \n"),
            params=list(params),
            database=session.database,
            settings=dict(session.settings),
            tables=[(table.id, len(table.columns)) for table in pipeline.tables],
            start=Feed(partial(warehouse.open, source), point).position.text(source),
            created=warehouse.env.now(),
        )
        if twin := next((j for j in warehouse.catalog.jobs if _gist(j) == _gist(job)), None):
            if not twin.stopped:
                raise InvalidError(f"job {twin.id} runs this statement already. See SHOW JOBS.")
            job = replace(twin, stopped=False)
        warehouse.save_job(job)
    session.jobs.start(session)
    return Output.of({"job_id": [job.id]})


def _can_be_stored(value: object) -> bool:
    return isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


def _gist(job: Job) -> object:
    """What two jobs share if they would write the same rows."""
    words = Words(job.statement).remaining()
    written = [(w.kind, w.text if w.kind == "string" else w.text.lower()) for w in words]
    return written, job.params, job.settings, [table for table, _ in job.tables]


def stop(session: Session, words: Words) -> None:
    words.expect("JOB")
    id_ = str(words.value())
    words.accept("WITH SAVEPOINT")  # a job's position is always kept
    drains = words.accept("WITH DRAIN")
    words.end()
    with session.jobs.paused():
        job = next((job for job in session.warehouse.catalog.jobs if job.id == id_), None)
        if job is None:
            raise NotFoundError(f"there is no job '{id_}'. See SHOW JOBS.")
        if drains and not job.stopped:
            session.jobs.drain(job)
        session.warehouse.save_job(replace(job, stopped=True))
