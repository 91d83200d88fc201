package mobilize.android;

import mobilize.android.internal.base.Json;
import org.json.JSONObject;

/** A piece of a reply. */
public final class Chunk {
    public enum Kind {
        TEXT,
        THOUGHT,
        /** A whole call of an offered tool, with the types of its schema. {@link #text} is the tool's name. */
        TOOL_CALL,
        /** What a {@link Tool} returned. The results come in the order of their calls. */
        TOOL_RESULT
    }

    public final Kind kind;
    public final String text;
    /** A call's arguments as a JSON object. It is empty for any other chunk. */
    public final String argumentsJson;

    public Chunk(Kind kind, String text) {
        this(kind, text, "{}");
    }

    private Chunk(Kind kind, String text, String argumentsJson) {
        this.kind = kind;
        this.text = text;
        this.argumentsJson = argumentsJson;
    }

    public static Chunk call(String name, String argumentsJson) {
        return new Chunk(Kind.TOOL_CALL, name, argumentsJson);
    }

    public JSONObject arguments() {
        return (JSONObject) Json.forApp(Json.map(Json.parse(argumentsJson)));
    }

    /** What it adds to the answer, which is nothing unless it is text. */
    public String answer() {
        return kind == Kind.TEXT ? text : "";
    }

    @Override
    public String toString() {
        return kind + " " + text + (kind == Kind.TOOL_CALL ? argumentsJson : "");
    }
}
