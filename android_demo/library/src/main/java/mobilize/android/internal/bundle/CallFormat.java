package mobilize.android.internal.bundle;

import java.util.List;
import java.util.Map;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;

/** How a model writes a tool call. It is data from the bundle, and docs/formats.md describes it. */
public final class CallFormat {
    public final String start;
    public final String end;
    private final Map<String, Object> layout;

    public CallFormat(Map<String, Object> fields) {
        start = Json.text(fields.get("start"));
        end = Json.text(fields.get("end"));
        layout = Json.map(fields.getOrDefault("layout", Json.at(Shared.LAYOUTS, Json.text(fields.get("syntax")))));
    }

    static CallFormat of(Map<String, Object> manifest) {
        return manifest.get("tool_calls") == null ? null : new CallFormat(Json.map(manifest.get("tool_calls")));
    }

    /** The format of the runtime's parser that a bundle's LlmModelType names, or null. */
    static CallFormat declared(Proto type) {
        Map<String, Object> parser = parserOf(type);
        if (parser.isEmpty()) {
            return null;
        }
        Map<String, Object> usual = Json.map(parser.get("format"));
        if (Json.text(usual.get("start")).isEmpty()) { // The runtime's markers are parts of the call itself.
            return new CallFormat(usual);
        }
        Object layout = Json.map(Shared.LAYOUTS).getOrDefault(given(type, "syntax_type"), usual.get("layout"));
        return new CallFormat(Json.with(
                usual,
                "start", given(type, "code_fence_start"),
                "end", given(type, "code_fence_end"),
                "layout", Json.with(Json.map(layout), "quote", given(type, "open_quote"))));
    }

    static String fenceOf(Proto metadata) {
        Proto type = metadata.message(6);
        String given = given(type, "code_fence_start");
        String fence = given == null ? Json.text(parserOf(type).get("fence")) : given;
        return fence.isEmpty() ? metadata.message(15).text(1) : fence; // that of a parser of regular expressions
    }

    private static Map<String, Object> parserOf(Proto type) {
        for (Object parser : Json.list(Shared.PARSERS)) {
            if (type.has((int) Json.integer(Json.at(parser, "field"), 0))) {
                return Json.map(parser);
            }
        }
        return Json.object();
    }

    /** What the bundle sets a field of its parser to, or null. */
    private static String given(Proto type, String name) {
        Map<String, Object> parser = parserOf(type);
        Proto settings = type.message((int) Json.integer(parser.get("field"), 0));
        String text = settings.text((int) Json.integer(Json.at(parser, "fields", name), 0));
        return text.isEmpty() ? null : text;
    }

    /** Whether a call is a JSON object with its name and its arguments. */
    public boolean isObject() {
        return Json.isTrue(layout.get("object"));
    }

    /** One of the layout's texts, by its key. */
    public String text(String key) {
        return Json.text(layout.get(key));
    }

    public List<Object> texts(String key) {
        return Json.list(layout.get(key));
    }

    /** The text that every block of calls begins with. It is empty if a block is the whole reply. */
    public String opening() {
        return start.isEmpty() ? Text.before(text("before_name"), " ") : start;
    }
}
