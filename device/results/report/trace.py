"""A result's timeline as a Perfetto trace: a track of phases, a track of tokens, and a counter for each series."""

from operator import itemgetter

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from mobilize.device.results.result import Result

ROOT, PHASES, TOKENS, FIRST_COUNTER = 1, 2, 3, 4
SEQUENCE = 1


def perfetto_trace(result: Result) -> bytes:
    """Serialize a result's timeline. Timestamps are on the device's boot clock, as in the phone's own traces."""
    trace = protos.Trace()
    timeline = result.timeline
    kinds = protos.TrackEvent
    # Serialized traces can be concatenated. So each event is written into the same packet and serialized alone, which
    # is much faster than making thousands of packets.
    events: list[tuple[int, bytes]] = []
    single = protos.Trace()
    packet = single.packet.add(trusted_packet_sequence_id=SEQUENCE)

    def track(uuid: int, name: str) -> protos.TrackDescriptor:
        descriptor = trace.packet.add(trusted_packet_sequence_id=SEQUENCE).track_descriptor
        descriptor.uuid, descriptor.name = uuid, name
        if uuid != ROOT:
            descriptor.parent_uuid = ROOT
        return descriptor

    def emit(seconds: float) -> None:
        packet.timestamp = timestamp = ((timeline.origin_us or 0) + round(seconds * 1e6)) * 1000
        events.append((timestamp, single.SerializeToString()))

    def span(uuid: int, name: str, start_s: float, end_s: float) -> None:
        packet.track_event.CopyFrom(kinds(type=kinds.TYPE_SLICE_BEGIN, track_uuid=uuid, name=name))
        emit(start_s)
        packet.track_event.CopyFrom(kinds(type=kinds.TYPE_SLICE_END, track_uuid=uuid))
        emit(end_s)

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
        event = packet.track_event
        event.CopyFrom(kinds(type=kinds.TYPE_COUNTER, track_uuid=uuid))
        # A counter holds its value until the next, so only changes and the last sample are written.
        held = None
        last = len(series.values) - 1
        for index, (seconds, value) in enumerate(zip(series.times_s, series.values, strict=False)):
            if value != held or index == last:
                event.double_counter_value = value
                emit(seconds)
            held = value

    events.sort(key=itemgetter(0))
    return b"".join([trace.SerializeToString(), *(event for _, event in events)])
