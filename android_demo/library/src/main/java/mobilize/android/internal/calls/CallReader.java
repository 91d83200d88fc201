package mobilize.android.internal.calls;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import mobilize.android.Chunk;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.bundle.CallFormat;

/** Reads the block of tool calls at the start of a text, in any format. A block is read whole or not at all. */
final class CallReader extends Cursor {
    private static final List<String> OBJECT_KEYS = Json.listOf("name", "arguments", "parameters", "id", "type");

    private final CallFormat format;
    private final Map<String, Object> schemas;

    /** {@code schemas} has each offered tool's parameters, by its name. */
    CallReader(String text, boolean whole, CallFormat format, Map<String, Object> schemas) {
        super(text, whole, format.text("quote"));
        this.format = format;
        this.schemas = schemas;
    }

    /** Reads the block, and returns its calls. {@link #place} is then the block's length. */
    List<Chunk> block() {
        place = format.start.length();
        boolean inList = afterFillers("[");
        List<Chunk> calls = Json.listOf(call());
        while (inList && !afterFillers("]")) {
            calls.add(call());
        }
        while ((!format.end.isEmpty() || format.opening().isEmpty()) && !hasEnded()) {
            calls.add(call());
        }
        return calls;
    }

    private boolean afterFillers(String expected) {
        while (format.texts("fillers").stream().anyMatch(filler -> take((String) filler))) {
            continue;
        }
        return take(expected);
    }

    /** Whether the block ends here. Models may omit the end marker before they stop, or before the next block. */
    private boolean hasEnded() {
        afterFillers("");
        if (atEnd()) {
            place = text.length();
            return true;
        }
        return !format.end.isEmpty() && (take(format.end) || sees(format.start) >= 0);
    }

    private Chunk call() {
        if (format.isObject()) {
            return object();
        }
        require(take(format.text("before_name")));
        String name = name();
        return typed(name, format.text("after_value").isEmpty()
                ? pairs(format.text("after_key"), format.text("after_arguments"), 1, key -> true)
                : plainPairs());
    }

    private Chunk typed(String name, Map<String, Object> arguments) {
        require(schemas.containsKey(name));
        return Chunk.call(name, Json.write(ArgumentTypes.typed(arguments, schemas.get(name))));
    }

    private Chunk object() {
        require(take("{"));
        Map<String, Object> fields = pairs(":", "}", 1, OBJECT_KEYS::contains);
        Object arguments = fields.getOrDefault("arguments", fields.get("parameters"));
        if (arguments instanceof String json) { // as in OpenAI's API, from which training data is made
            arguments = json.trim().isEmpty() ? null : readValue(json);
        }
        require(fields.get("name") instanceof String && (arguments == null || arguments instanceof Map));
        require(!fields.containsKey("arguments") || !fields.containsKey("parameters"));
        // With no arguments, an `id` or a `type` may be one that the model put beside the name.
        boolean hasNoMore = !fields.containsKey("id") && "function".equals(fields.getOrDefault("type", "function"));
        require(fields.containsKey("arguments") || fields.containsKey("parameters") || hasNoMore);
        return typed((String) fields.get("name"), Json.map(arguments));
    }

    /** Reads a tool's name. The offered names are tried first, so that they may hold any character. */
    private String name() {
        int start = place;
        for (String name : schemas.keySet()) {
            if (take(name) && nameEnds()) {
                return name;
            }
            place = start;
        }
        String name = word();
        require(nameEnds());
        return name;
    }

    private boolean nameEnds() {
        if (!format.text("before_id").isEmpty() && take(format.text("before_id"))) {
            word();
        }
        return take(format.text("after_name"));
    }

    /** Reads the arguments of a format whose values have no quotes, such as XML. */
    private Map<String, Object> plainPairs() {
        Map<String, Object> fields = new LinkedHashMap<>();
        while (!take(format.text("after_arguments"))) {
            require(take(format.text("before_key")));
            int start = place;
            while (place < text.length() && "<>\"'\n".indexOf(text.charAt(place)) < 0) {
                place++;
            }
            String key = text.substring(start, place).trim();
            require(take(format.text("after_key")));
            put(fields, key, new Raw(plainValue(), false));
        }
        return fields;
    }

    private String plainValue() {
        int start = place;
        List<Object> verbatim = format.texts("verbatim");
        if (!verbatim.isEmpty() && take((String) verbatim.get(0))) {
            return upTo((String) verbatim.get(1), format.text("after_value"));
        }
        String value = upTo(format.text("after_value"), "");
        // With the start of another argument in it, this value was never closed.
        String another = Text.withoutEnd(format.text("before_key").replace(" = ", "="), "\"");
        require(!text.substring(start, place).contains(another));
        return Text.withoutEnd(Text.withoutStart(value, format.text("padding")), format.text("padding"));
    }

    /** Reads a value up to two texts in a row. It may contain those, so an argument or the call's end must follow. */
    private String upTo(String end, String then) {
        int start = place;
        while (true) {
            until(end);
            int stop = place - end.length();
            if (take(then) && (sees(format.text("before_key")) >= 0 || sees(format.text("after_arguments")) >= 0)) {
                return text.substring(start, stop);
            }
        }
    }
}
