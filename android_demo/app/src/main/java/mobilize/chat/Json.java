package mobilize.chat;

import org.json.JSONException;
import org.json.JSONObject;
import org.json.JSONTokener;

/** org.json, with a limit on nesting and without checked exceptions where nothing can go wrong. */
public final class Json {
    static final int MAX_DEPTH = 64;

    private Json() {}

    /** An object of keys and values in turn. A null value is left out. */
    public static JSONObject object(Object... pairs) {
        JSONObject object = new JSONObject();
        try {
            for (int i = 0; i < pairs.length; i += 2) {
                object.put((String) pairs[i], pairs[i + 1]);
            }
        } catch (JSONException e) {
            throw new IllegalArgumentException(e);
        }
        return object;
    }

    public static JSONObject parse(String text) throws JSONException {
        return new JSONObject(new JSONTokener(text) {
            private int depth;

            @Override
            public Object nextValue() throws JSONException {
                if (++depth > MAX_DEPTH) {
                    throw new JSONException("It is nested more than " + MAX_DEPTH + " deep");
                }
                Object value = super.nextValue();
                depth--;
                return value;
            }
        });
    }
}
