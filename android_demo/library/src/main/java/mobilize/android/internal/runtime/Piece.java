package mobilize.android.internal.runtime;

import java.util.Map;
import mobilize.android.internal.base.Json;

/** What the runtime streamed, and when. */
public final class Piece {
    public final long nanos = System.nanoTime();
    final String error;
    final boolean last;
    private final String json;

    Piece(String json, String error, boolean last) {
        this.json = json;
        this.error = error;
        this.last = last;
    }

    /** Empty at the end, and while the model is silent. */
    public Map<String, Object> message() {
        return Json.map(json.isEmpty() ? null : Json.parse(json));
    }
}
