package mobilize.chat.engine;

import org.json.JSONObject;

/** Something that the model can call. */
public interface Tool {
    /** The function in OpenAI's form: its `name`, its `description`, and its `parameters` as a JSON schema. */
    JSONObject declaration();

    /**
     * Returns what the model is told. The arguments are the model's own words: any may be missing, and MiniCPM5 gives
     * numbers as strings. To refuse them, throw IllegalArgumentException with a message that says how to do better.
     */
    String call(JSONObject arguments);
}
