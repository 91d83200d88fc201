package mobilize.android;

import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
import mobilize.android.internal.chat.Chunks;

/** A reply that has ended: all its chunks, joined. */
public final class Reply {
    public final String text;
    public final String thought;
    /** The calls that the app is to answer, each with {@link Message#toolResult}. */
    public final List<Chunk> calls;
    public final Usage usage;

    Reply(List<Chunk> chunks, List<Chunk> calls, Usage usage) {
        text = Chunks.joined(chunks, Chunk.Kind.TEXT);
        thought = Chunks.joined(chunks, Chunk.Kind.THOUGHT);
        this.calls = Collections.unmodifiableList(calls);
        this.usage = usage;
    }

    static List<Chunk> callsIn(List<Chunk> chunks) {
        return chunks.stream().filter(chunk -> chunk.kind == Chunk.Kind.TOOL_CALL).collect(Collectors.toList());
    }
}
