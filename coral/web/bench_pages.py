"""A benchmark's page, and its JSON and CSV."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import FiniteFloat

from coral.runs import comparison_text, scores
from coral.runs.benches import BenchRecord
from coral.runs.comparing import compare
from coral.runs.shapes import Comparison
from coral.web import charts
from coral.web.launch import key_of
from coral.web.rendering import page

router = APIRouter()


def _find(request: Request, key: str) -> Path:
    if not (folder := request.app.state.catalogue.benches().get(key)):
        raise HTTPException(404, "There is no such benchmark here.")
    return Path(folder)


Folder = Annotated[Path, Depends(_find)]


@router.get("/api/benches", tags=["read"])
def benches(request: Request) -> dict[str, str]:
    """Each benchmark's folder, by its key."""
    return {key: str(folder) for key, folder in request.app.state.catalogue.benches().items()}


@router.get("/api/benches/{key}", tags=["read"])
def comparison(folder: Folder, threshold: FiniteFloat | None = None) -> list[Comparison]:
    return compare([folder], threshold, curves=True)


@router.get("/benches/{key}/table.csv", include_in_schema=False)
def as_csv(folder: Folder, threshold: FiniteFloat | None = None) -> Response:
    text = comparison_text.as_csv(compare([folder], threshold))
    return Response(text, media_type="text/csv", headers={"Content-Disposition": "attachment"})


@router.get("/benches/{key}", include_in_schema=False)
def bench(
    request: Request,
    key: str,
    folder: Folder,
    over: charts.Axis = "seconds",
    whole: bool = False,
    threshold: FiniteFloat | None = None,
) -> Response:
    tasks = {
        task: {
            "rows": rows,
            "grid": comparison_text.grid(rows),
            "remarks": comparison_text.remarks(rows),
            "chart": charts.curves(rows[: scores.MAX_SERIES], over, not whole),
        }
        for task, rows in comparison_text.by_task(compare([folder], threshold, curves=True)).items()
    }
    name = BenchRecord.read(folder).name
    return page(
        request, None, "bench.html", name=name, key=key, tasks=tasks, over=over, whole=whole, key_of=key_of
    )
