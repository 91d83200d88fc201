package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/** What is fixed for a chat. ChatOptions describes each field, and null leaves one to the bundle. */
public final class Settings implements Cloneable {
    public List<Map<String, Object>> tools = new ArrayList<>();
    public Boolean think;
    public Double temperature;
    public Double topP;
    public Integer topK;
    public Integer seed;
    public boolean dropsOldest;
    public boolean reusesStart = true;

    public Settings copy() {
        try {
            Settings copy = (Settings) clone();
            copy.tools = new ArrayList<>(tools);
            return copy;
        } catch (CloneNotSupportedException e) {
            throw new AssertionError(e);
        }
    }
}
