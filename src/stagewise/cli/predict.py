"""`stagewise predict`: one prediction for each data row, a batch at a time."""

import sys
import warnings
from collections.abc import Generator
from contextlib import closing, nullcontext

import click
import numpy as np
import polars as pl

from stagewise.atomic import replace_atomically
from stagewise.cli.cluster import connect_to_scheduler, open_parquet_dataset
from stagewise.cli.console import prefix_errors, sanitize_text
from stagewise.cli.paths import InputFile, handle_write_errors
from stagewise.cli.prediction_writers import get_writer, write_csv
from stagewise.cli.predictor import OutputOptions, PredictionBatch, Predictor
from stagewise.cli.saved_model import SavedModel
from stagewise.data.schema import UnseenCategoriesWarning
from stagewise.tables import ReadOptions, read_row_batches
from stagewise.tables.chunked import ChunkReader
from stagewise.tables.conversion import get_batch_row_count
from stagewise.tables.parquet_dataset import ParquetChunk


def run_predict(
    saved: SavedModel,
    data: InputFile,
    options: ReadOptions,
    output_options: OutputOptions,
    output: str | None,
    scheduler: str | None = None,
) -> None:
    """Write a prediction for each row of `data` to the file `output`, or to standard output."""
    notes: list[str] = []
    write = get_writer(output)
    classes = np.asarray(getattr(saved.model, "classes_", ()))
    keeps_dtype = write is not write_csv and classes.dtype.kind in "biuf"
    labels = pl.Series(classes) if keeps_dtype else pl.Series(saved.labels, dtype=pl.String)
    predictor = Predictor(saved, labels, output_options)
    predictor.validate_options()
    batches = _predict_file(predictor, data, options, scheduler, notes)
    # Unseen categories are reported once, for the whole file.
    with (
        handle_write_errors(output),
        closing(batches),
        warnings.catch_warnings(action="ignore", category=UnseenCategoriesWarning),
    ):
        with nullcontext(sys.stdout.buffer) if output is None else replace_atomically(output) as file:
            write(file, predictor.get_output_schema(), batches)
        for note in notes:
            click.echo(f"Note: {sanitize_text(note)}", err=True)


def _predict_file(
    predictor: Predictor, data: InputFile, options: ReadOptions, scheduler: str | None, notes: list[str]
) -> Generator[pl.DataFrame]:
    """Yield the predictions for each batch of `data`, and then warn once about unseen categories."""
    schema = predictor.saved.model.schema_
    unseen_counts = np.zeros((len(schema.categories), 2), np.int64)
    with (
        prefix_errors(data.name),
        closing(_predict_batches(predictor, data, options, scheduler, notes)) as batches,
    ):
        for batch in batches:
            unseen_counts += batch.unseen_counts
            yield batch.predictions
    for message in schema.describe_unseen(unseen_counts):
        click.echo(f"Warning: {sanitize_text(message)}", err=True)


def _predict_batches(
    predictor: Predictor, data: InputFile, options: ReadOptions, scheduler: str | None, notes: list[str]
) -> Generator[PredictionBatch]:
    """Yield the batches in file order, from this process or the cluster. Append remarks to `notes`."""
    table_schema, id_names = predictor.saved.apply_read_options(options), predictor.options.id_names
    if scheduler is None and not data.is_directory:
        yield from map(
            predictor.predict_batch, read_row_batches(data.source, table_schema, options, notes, id_names)
        )
        return
    dataset = open_parquet_dataset(data)
    reader = ChunkReader.for_prediction(dataset, table_schema, options, id_names)
    chunks = dataset.iterate_chunks(get_batch_row_count(len(reader.names)))
    if scheduler is None:
        yield from (_predict_chunk(chunk, predictor, reader) for chunk in chunks)
    else:
        predictor.saved.model.set_params(n_jobs=1)  # each of a worker's threads takes a chunk
        with connect_to_scheduler(scheduler) as cluster_map:
            yield from cluster_map(_predict_chunk, chunks, predictor, reader)
    notes += dataset.notes


def _predict_chunk(chunk: ParquetChunk, predictor: Predictor, reader: ChunkReader) -> PredictionBatch:
    return predictor.predict_batch(reader.read_batch(chunk))
