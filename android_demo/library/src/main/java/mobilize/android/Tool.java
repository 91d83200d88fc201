package mobilize.android;

import org.json.JSONObject;

/** Does what a tool is for, on a background thread. */
public interface Tool {
    /**
     * Returns what the model is told. The arguments have the types of the tool's schema, but any may be missing. To
     * refuse them, throw IllegalArgumentException with a message that says how to do better. The model is told of a
     * JSONException too, as {@code getString} throws for a missing key. Any other exception ends the reply.
     */
    String call(JSONObject arguments) throws Exception;
}
