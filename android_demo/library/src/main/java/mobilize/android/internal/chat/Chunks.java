package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import mobilize.android.Chunk;
import mobilize.android.Chunk.Kind;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Text;

/** Between chunks and messages. */
public final class Chunks {
    private Chunks() {}

    /** The thought and the text in one of the runtime's streamed messages. It gets no tools, so it parses no calls. */
    static List<Chunk> of(Map<String, Object> message) {
        List<Chunk> chunks = new ArrayList<>();
        Json.map(message.get("channels")).forEach((name, text) -> chunks.add(new Chunk(Kind.THOUGHT, Json.text(text))));
        chunks.add(new Chunk(Kind.TEXT, textOf(message)));
        chunks.removeIf(chunk -> chunk.text.isEmpty());
        return chunks;
    }

    public static String textOf(Map<String, Object> message) {
        StringBuilder text = new StringBuilder(Json.text(message.get("content")));
        Json.list(message.get("content")).forEach(part -> text.append(Json.text(Json.at(part, "text"))));
        return text.toString();
    }

    public static String joined(List<Chunk> chunks, Kind kind) {
        StringBuilder text = new StringBuilder();
        chunks.forEach(chunk -> text.append(chunk.kind == kind ? chunk.text : ""));
        return text.toString();
    }

    /** A reply as one message of the history, without the white space that the template will add again. */
    public static Map<String, Object> asMessage(List<Chunk> chunks, boolean spaced) {
        List<Object> calls = new ArrayList<>();
        for (Chunk chunk : chunks) {
            if (chunk.kind == Kind.TOOL_CALL) {
                var function = Json.object("name", chunk.text, "arguments", Json.parse(chunk.argumentsJson));
                calls.add(Json.object("type", "function", "function", function));
            }
        }
        String thought = joined(chunks, Kind.THOUGHT);
        String text = Text.withoutStart(joined(chunks, Kind.TEXT), spaced ? " " : "");
        return Json.object(
                "role", "assistant",
                "content", calls.isEmpty() ? text : text.replaceAll("\\A\\n+|(?<!\\n)\\n+\\z", ""),
                "channels", thought.isEmpty() ? null : Json.object("thought", thought),
                "tool_calls", calls.isEmpty() ? null : calls);
    }
}
