"""A result's timeline as a Perfetto trace: a track of phases, a track of tokens, and a counter for each series."""

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from mobilize.device.results.result import Result

ROOT, PHASES, TOKENS, FIRST_COUNTER = 1, 2, 3, 4
SEQUENCE = 1


def perfetto_trace(result: Result) -> bytes:
    """Timestamps are on the device's boot clock, as in the phone's own traces."""
    trace, timeline, kinds = protos.Trace(), result.timeline, protos.TrackEvent
    events: list[tuple[int, protos.TrackEvent]] = []

    def track(uuid: int, name: str) -> protos.TrackDescriptor:
        descriptor = trace.packet.add(trusted_packet_sequence_id=SEQUENCE).track_descriptor
        descriptor.uuid, descriptor.name = uuid, name
        if uuid != ROOT:
            descriptor.parent_uuid = ROOT
        return descriptor

    def at(seconds: float, event: protos.TrackEvent) -> None:
        events.append((((timeline.origin_us or 0) + round(seconds * 1e6)) * 1000, event))

    def span(uuid: int, name: str, start_s: float, end_s: float) -> None:
        at(start_s, kinds(type=kinds.TYPE_SLICE_BEGIN, track_uuid=uuid, name=name))
        at(end_s, kinds(type=kinds.TYPE_SLICE_END, track_uuid=uuid))

    track(ROOT, result.name)
    track(PHASES, "phases")
    for phase in timeline.phases:
        span(PHASES, phase.name, phase.start_s, phase.end_s)
    track(TOKENS, "tokens")
    for run in [*result.runs, *(result.sustained.runs if result.sustained else [])]:
        previous = run.start_s + run.prefill_s
        for arrival in run.token_times_s:
            span(TOKENS, "token", previous, arrival)
            previous = arrival
    for uuid, (name, series) in enumerate(sorted(timeline.series.items()), FIRST_COUNTER):
        counter = track(uuid, name).counter
        if series.unit == "bytes":
            counter.unit = protos.CounterDescriptor.UNIT_SIZE_BYTES
        else:
            counter.unit_name = series.unit
        for seconds, value in zip(series.times_s, series.values, strict=False):
            at(seconds, kinds(type=kinds.TYPE_COUNTER, track_uuid=uuid, double_counter_value=value))

    for timestamp, event in sorted(events, key=lambda pair: pair[0]):
        trace.packet.add(timestamp=timestamp, trusted_packet_sequence_id=SEQUENCE, track_event=event)
    return bytes(trace.SerializeToString())
